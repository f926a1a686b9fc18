"""The part of a recipe that converts Mamba-2 layers."""

import math

import numpy as np

from stretto.formats.metadata import Metadata
from stretto.models.conversion.recipe import Recipe


def add_mamba2(
    recipe: Recipe,
    config: Metadata,
    *,
    conv_kernel: int,
    state_size: int,
    groups: int,
    heads: int,
    inner_size: int,
) -> None:
    """Each family has names of its own for the sizes, so it reads them from the config itself."""
    limits = config.get("time_step_limit") or ()
    if any(isinstance(limit, int | float) and limit not in (0, math.inf) for limit in limits):
        raise config.error("time_step_limit", "is set, and GGUF has no key for it")
    recipe.metadata |= {
        "ssm.conv_kernel": conv_kernel,
        "ssm.state_size": state_size,
        "ssm.group_count": groups,
        "ssm.time_step_rank": heads,
        "ssm.inner_size": inner_size,
    }
    recipe.renames[r"\.dt_bias$"] = ".dt_proj.bias"
    recipe.transforms |= {
        "ssm_conv1d.weight": lambda x: x[:, 0],
        "ssm_a": lambda logarithms: -np.exp(logarithms)[:, None],
        "ssm_d": lambda x: x[:, None],
        "ssm_norm.weight": lambda x: x.reshape(groups, -1),
    }

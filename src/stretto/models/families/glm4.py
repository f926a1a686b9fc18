"""The dense GLM-4 models: Llama with RoPE on half of each head, and gate and up in one matrix.

Those of 2024 have the architecture `chatglm`. Those from 2025 on have `glm4`, and post-norms.
"""

from stretto.graph.ops import Op
from stretto.models.conversion.recipe import CheckpointType, default_sizes
from stretto.models.conversion.steps import (
    base_recipe,
)
from stretto.models.decoder import decoder
from stretto.models.family import Family
from stretto.models.module import Model


def _with_rotary_size(model: Model) -> Model:
    """In a file that does not state it, RoPE rotates half of each head."""
    if "rope.dimension_count" in model.metadata:
        return model
    return model.with_keys({"rope.dimension_count": model.config.key_size // 2})


def chatglm_forward(model: Model) -> Op:
    return decoder(_with_rotary_size(model), interleaved_rope=True)


def forward(model: Model) -> Op:
    # For the vision models, which have M-RoPE, llama.cpp's converter sorts the pairs into halves.
    sections = model.metadata.items("rope.dimension_sections", int, [])
    has_mrope = len(sections) >= 2 and min(sections[:2]) > 0
    return decoder(_with_rotary_size(model), interleaved_rope=not has_mrope, post_norms=True)


_DEFAULTS = {
    **default_sizes(layers=40, hidden=4096, intermediate=13696, heads=32, context=131_072),
    "num_key_value_heads": 2,
    "head_dim": 128,
    "rms_norm_eps": 1.5625e-7,
    "partial_rotary_factor": 0.5,
}

CHATGLM = Family(
    architecture="chatglm",
    forward=chatglm_forward,
    checkpoints={"glm": CheckpointType(base_recipe, _DEFAULTS)},
    tensor_parallel=True,
)
GLM4 = Family(
    architecture="glm4",
    forward=forward,
    checkpoints={"glm4": CheckpointType(base_recipe, _DEFAULTS)},
    tensor_parallel=True,
)

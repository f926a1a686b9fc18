"""Under `--spec-type auto`, a much smaller model that is already on the machine drafts by itself.

Such a sibling never costs the model anything but memory that is left over: the model's own plan is
made first, and stays as it is. A file that cannot serve is passed over in silence.
"""

import logging
import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from stretto.base.errors import StrettoError
from stretto.base.settings import Settings
from stretto.formats.header import read_general_keys
from stretto.formats.metadata import Metadata
from stretto.formats.model_file import ModelFile
from stretto.models import architecture
from stretto.models.drafters import network_for
from stretto.models.drafters.network import Kind, Network
from stretto.models.encoders.graphs import file_pooling
from stretto.models.family import find_family
from stretto.planning.plan import Plan
from stretto.planning.planner import USABLE_SHARE, Planner
from stretto.store.neighbours import files_near
from stretto.store.opening import open_text_model

log = logging.getLogger(__name__)

# Sizes are shares of the weights that the model reads for one token. A draft of three tokens from a
# sibling of the largest size takes most of a step, and gains little.
_MAX_SHARE = 1 / 5
_BEST_SHARE = 1 / 20
# Quantisations of under four bits cost a small model much accuracy, so they come last.
_COARSE_TYPES = ("Q1", "Q2", "Q3", "IQ1", "IQ2", "IQ3", "TQ")
_MAX_VOCABULARY_PADDING = 1024  # by which the embedding tables of one family differ
# A sibling reads only about so many of a prompt's last tokens, or a long prompt with a short answer
# would be slower than without it. Prompt lookup still copies from the whole prompt.
_MAX_PROMPT = 512
_MAX_OPENED = 6  # Reading a vocabulary takes up to 0.1 seconds of the model's start.


def with_sibling(plan: Plan, file: ModelFile, settings: Settings) -> Plan:
    """The plan with a sibling as its drafter, if the settings allow one and one fits."""
    is_wanted = settings.speculation.spec_type == "auto" and not settings.placement.draft_device
    is_on_one_device = len(plan.stages) == 1 and not plan.devices.shards
    if plan.draft or not (is_wanted and is_on_one_device and plan.fits):
        return plan
    for network, name in siblings(file):
        with suppress(StrettoError):
            drafting = Planner(file, settings, network, plan.devices).with_drafter(plan)
            if _has_room(drafting):
                log.info("drafting with %s; --spec-type lookup,ngram turns that off", name)
                return drafting
    return plan


def _has_room(plan: Plan) -> bool:
    return plan.fits and all(
        plan.in_domain_of(device).total <= device.memory * USABLE_SHARE for device in plan.sizes
    )


def siblings(file: ModelFile) -> Iterator[tuple[Network, str]]:
    """Yield the models that could draft for this one, the best first, each with its name."""
    if file_pooling(file):
        return  # A model that is made to embed text decodes nothing.
    names = files_near(file.path)
    coarse = []
    for path in _by_size(file, list(names))[:_MAX_OPENED]:
        with suppress(StrettoError, OSError):
            other = open_text_model(path)
            if not _is_much_smaller(other, file) or file_pooling(other):
                continue
            network = network_for(file, other)
            if network.kind is not Kind.SIMPLE:
                continue
            network = replace(network, max_prompt=_MAX_PROMPT)
            if other.quantisation.startswith(_COARSE_TYPES):
                coarse.append((network, names[path]))
            else:
                yield network, names[path]
    yield from coarse


def _by_size(file: ModelFile, paths: list[Path]) -> list[Path]:
    """The paths of small decoders that may have the file's vocabulary, the nearest size first."""
    active_bytes = sum(tensor.size * _use(file, name) for name, tensor in file.tensors.items())
    distances = {}
    for path in paths:
        with suppress(StrettoError, OSError):
            share = path.stat().st_size / active_bytes
            if path.is_file() and 0 < share <= _MAX_SHARE and _may_share_tokens(path, file):
                distances[path] = abs(math.log(share / _BEST_SHARE))
    return sorted(distances, key=distances.__getitem__)


def _may_share_tokens(path: Path, file: ModelFile) -> bool:
    """Judge by the keys before the vocabulary, which are quick to read."""
    keys = Metadata(str(path), read_general_keys(path))
    name = keys.text("general.architecture", "")
    embeddings = file.tensors["token_embd.weight"].rows
    difference = abs(keys.under(name).integer("vocab_size", embeddings) - embeddings)
    return find_family(name) is not None and difference <= _MAX_VOCABULARY_PADDING


def _is_much_smaller(other: ModelFile, file: ModelFile) -> bool:
    """Compare parameters too, since a coarser quantisation of the same model is no sibling."""
    active = sum(math.prod(each.shape) * _use(file, name) for name, each in file.tensors.items())
    has_tokens = "tokenizer.ggml.tokens" in other.metadata
    return has_tokens and other.parameters <= active * _MAX_SHARE


def _use(file: ModelFile, tensor: str) -> float:
    """The share of a tensor that one token reads."""
    if "_exps." not in tensor:
        return 1
    keys = file.metadata.under(architecture(file))
    used = keys.get("expert_used_count")
    return int(max(used) if isinstance(used, list) else used) / keys.integer("expert_count")

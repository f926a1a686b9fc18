"""A loaded model: its plan, tokenizer and template, wired to a program and an engine."""

import atexit
import logging
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stretto.base.errors import ClusterError, DeviceError, InputError, ModelError
from stretto.base.options import Options
from stretto.base.settings import PrefixCacheSettings, Settings
from stretto.engine.engine import Engine
from stretto.engine.prefix_cache import PrefixCache
from stretto.engine.request import Request
from stretto.engine.runner import ModelRunner
from stretto.formats.metadata import Metadata
from stretto.formats.model_file import open_model
from stretto.graph.cache_kinds import CacheKind
from stretto.graph.ops import Rows
from stretto.graph.program import Program
from stretto.graph.step import Limits
from stretto.memory.pool import PagePool
from stretto.planning.fitting import make_plan
from stretto.planning.placement import shard_weights
from stretto.planning.validation import validate_plan
from stretto.runtime.host import Host
from stretto.runtime.programs import Programs
from stretto.speculation.networks import DRAFTERS
from stretto.speculation.speculator import Speculator
from stretto.text.chat_format import ChatFormat
from stretto.text.grammar import Grammars
from stretto.text.template import ChatTemplate
from stretto.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)

DEFAULT_CACHE_BYTES = 4 << 30  # of idle prefixes, where the context has that much to spare

_RECOMMENDED = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repeat_penalty",
    "penalty_last_n": "repeat_last_n",
    "xtc_probability": "xtc_probability",
    "xtc_threshold": "xtc_threshold",
    "sequence": "samplers",
}


def recommended_options(metadata: Metadata) -> Options:
    """The defaults, with the sampling that the model's makers recommend where it is valid."""
    options = Options()
    for key, name in _RECOMMENDED.items():
        with suppress(InputError):
            options = options.changed({name: metadata.get(f"general.sampling.{key}")})
    if metadata.get("general.sampling.mirostat"):
        log.warning("the model recommends Mirostat sampling, which is not supported and stays off")
    return options


def _pools(
    program: Program, limits: Limits, settings: PrefixCacheSettings
) -> dict[CacheKind, PagePool]:
    budget = DEFAULT_CACHE_BYTES if settings.cache_ram < 0 else settings.cache_ram << 20
    slots, pools = settings.prefix_cache_slots, {}
    for kind, size in program.page_bytes.items():
        most_idle = kind.max_cached_pages(budget // size, settings.ctx_checkpoints)
        pools[kind] = PagePool(limits.pages[kind], most_idle, None if slots < 0 else slots)
    return pools


class Model:
    def __init__(
        self, path: Path, settings: Settings, defaults: Mapping[str, Any], host: Host
    ) -> None:
        self.file, self.settings = open_model(path), settings
        self.host = host
        self.plan = plan = make_plan(self.file, settings, self.host.ledger)
        validate_plan(plan, self.file, settings, host.ledger)
        self.defaults = recommended_options(self.file.metadata).changed(defaults)
        self.tokenizer = Tokenizer(self.file.metadata, plan.graph.vocabulary)
        if self.tokenizer.size > plan.graph.vocabulary:
            raise ModelError(
                f"{path} has {self.tokenizer.size} tokens but {plan.graph.vocabulary} embeddings"
            )
        self.template = ChatTemplate(self.tokenizer.vocabulary, settings.source.chat_template)
        self.chat, self.grammars = ChatFormat(self.template), Grammars(self.tokenizer)
        try:
            self.programs = Programs(self.file, plan, settings, self.host)
        except DeviceError as error:
            if not self._can_fall_back(error):
                raise
            self._load_again(error)
        self.engine = Engine(
            self._equipment(),
            self.tokenizer,
            settings.scheduler,
            self._recover,
            pins_tokens=bool(settings.lossy.fa_window),
        )
        atexit.register(self.close)  # before the interpreter unloads the kernels

    @property
    def program(self) -> Program:
        return self.programs.model

    def _can_fall_back(self, error: DeviceError) -> bool:
        is_chosen = self.plan.devices.gpu is not None and self.settings.placement.device == "auto"
        return is_chosen and not isinstance(error, ClusterError)

    def _load_again(self, error: DeviceError) -> None:
        """On the devices that there are now, with the same context and shares of tensors."""
        changes: dict[str, Any] = {"ctx_size": self.plan.limits.context}
        if (
            self.settings.placement.divides_tensors
            and not self.settings.placement.target_layer_split
        ):
            weights = shard_weights(self.plan.devices.shards, self.settings.placement)
            changes["target_layer_split"] = ",".join(map(str, weights))
        if self._can_fall_back(error):
            changes |= {"device": "cpu", "moe_expert_cache_size": 0, "moe_expert_cache_mib": 0}
        outcome = "the CPU takes over" if self._can_fall_back(error) else "loading it again"
        log.warning("%s; %s", str(error).partition(";")[0], outcome)
        settings = self.settings.changed(changes)
        if not (plan := make_plan(self.file, settings, self.host.ledger)).fits:
            raise error
        self.programs = Programs(self.file, plan, settings, self.host)
        self.plan, self.settings = plan, settings

    def _recover(self, error: DeviceError) -> ModelRunner:
        self.programs.close()
        self._load_again(error)
        return self._equipment()

    def _equipment(self) -> ModelRunner:
        plan, settings, programs, drafter = self.plan, self.settings, self.programs, None
        if (draft := plan.draft) and programs.drafter:
            pools, least = (
                _pools(programs.drafter, draft.limits, settings.prefix_cache),
                settings.speculation.spec_draft_p_min,
            )
            drafter = DRAFTERS[draft.network.kind](
                draft.network, draft.graph, programs.drafter, draft.limits, pools, least
            )
        # A drafter needs the features of a prompt's last rows, so those are run again.
        keeps_prompts = (
            settings.prefix_cache.cache_ram
            and settings.prefix_cache.prefix_cache_slots
            and "features" not in plan.graph.outputs
        )
        try:
            disk = PrefixCache.open_disk(self.file, plan, settings)
        except InputError:
            programs.close()
            raise
        pools = _pools(programs.model, plan.limits, settings.prefix_cache)
        features = "hidden" if draft and draft.graph.borrowed else "features"
        return ModelRunner(
            programs.model,
            plan.limits,
            pools,
            PrefixCache(
                programs.model,
                pools,
                settings.prefix_cache.prefill_cache_slots if keeps_prompts else 0,
                disk,
            ),
            Speculator(drafter, plan.limits, settings.speculation)
            if plan.limits.tree_rows
            else None,
            features if drafter else None,
            programs.close,
            programs.bursts,
        )

    def logits(self, ids: Sequence[int], first: int = 0) -> NDArray[np.float32]:
        """For each position from `first` on, the prediction of the token after it."""
        options = Options(max_tokens=0, temperature=0)
        self.engine.check(Request(ids, options))
        result = np.empty((len(ids) - first, self.tokenizer.size), np.float32)

        def keep(position: int, row: Mapping[str, Rows]) -> None:
            if position >= first:
                result[position - first] = row["logits"]

        self.engine.complete(Request(ids, options, on_row=keep))
        return result

    def close(self) -> None:
        atexit.unregister(self.close)
        self.engine.close()
        self.file.close()

"""A loaded model: its plan, tokenizer and chat template, with its programs and a running engine."""

import atexit
import logging
import threading
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from stretto.backends.interface import Backend
from stretto.base.errors import BusyError, ClusterError, DeviceError, ModelError
from stretto.base.options import Options
from stretto.base.settings import Settings
from stretto.engine.adapters import Adapters
from stretto.engine.engine import Engine
from stretto.engine.request import Request
from stretto.engine.runner import ModelRunner
from stretto.formats.model_file import ModelFile
from stretto.graph.ops import Rows
from stretto.graph.program import Program
from stretto.models.encoders.graphs import file_pooling, is_encoder
from stretto.planning.devices import choose_gpu
from stretto.planning.fitting import make_plan
from stretto.planning.placement import shard_weights
from stretto.runtime.decoder_embeddings import DecoderEmbeddings
from stretto.runtime.embedder import Embedder
from stretto.runtime.host import Host
from stretto.runtime.programs import Programs
from stretto.runtime.room import plan_with_room
from stretto.runtime.runner import make_runner
from stretto.runtime.sampling_defaults import recommended_options
from stretto.store.adapters import with_adapters
from stretto.store.presets import NO_PRESET, Preset
from stretto.text.chat_format import ChatFormat
from stretto.text.grammar import Grammars
from stretto.text.template import ChatTemplate
from stretto.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from stretto.runtime.vision import Vision

log = logging.getLogger(__name__)


class Model:
    """Plans a model's file, which it then owns, loads it on a Host, and starts its engine.

    `defaults` are the user's sampling options, which override those of the preset and then those
    that the file recommends. If a device fails, the model is loaded again, which replaces `plan`,
    `settings` and `programs`.
    """

    def __init__(
        self,
        file: ModelFile,
        settings: Settings,
        defaults: Mapping[str, Any],
        host: Host,
        preset: Preset = NO_PRESET,
    ) -> None:
        path = file.path
        self.file = preset.applied_to_file(file)
        if is_encoder(self.file):
            raise ModelError(
                f"{path} embeds or reranks, and generates no text; use it with `stretto serve`"
            )
        settings = preset.applied_to_settings(settings, self.file)
        for notice in preset.notices:
            log.warning("%s", notice)
        if preset.template_notice and not settings.source.chat_template:
            log.warning("%s", preset.template_notice)
        self.file = with_adapters(self.file, settings.adapters.choices)
        self.adapters = Adapters(settings.adapters, [each.digest for each in self.file.adapters])
        self.preset = preset
        self.settings = settings
        self.host = host
        self._embeddings: dict[str, DecoderEmbeddings] = {}  # by their pooling
        self._embeddings_lock = threading.Lock()
        self._is_closed = False
        self._failed_backends: set[Backend] = set()  # that `--device auto` has given up
        self.plan = plan_with_room(self.file, settings, host)
        self.defaults = (
            recommended_options(self.file.metadata).changed(preset.options).changed(defaults)
        )

        embeddings = self.plan.graph.vocabulary
        self.tokenizer = Tokenizer(self.file.metadata, embeddings)
        if self.tokenizer.size > embeddings:
            raise ModelError(f"{path} has {self.tokenizer.size} tokens but {embeddings} embeddings")
        self.template = ChatTemplate(self.tokenizer.vocabulary, settings.source.chat_template)
        self.chat = ChatFormat(self.template)
        self.grammars = Grammars(self.tokenizer)

        try:
            self.programs = Programs(self.file, self.plan, settings, host)
        except DeviceError as error:
            if not self._another_can_take_over(error):
                raise
            self._load_again(error)
        self.vision = self._make_vision()
        self.engine = Engine(
            make_runner(self.file, self.plan, self.programs, self.settings),
            self.tokenizer,
            settings.scheduler,
            self._recover,
            host.turns,
            adapters=self.adapters,
            pins_tokens=bool(settings.lossy.fa_window),
        )
        atexit.register(self.close)  # The engine must stop before the interpreter unloads kernels.

    @property
    def program(self) -> Program:
        return self.programs.model

    @property
    def sees_pictures(self) -> bool:
        return self.vision is not None

    def _make_vision(self) -> "Vision | None":
        plan = self.plan
        if not plan.tower:
            return None
        from stretto.runtime.vision import Vision

        return Vision(plan.tower, plan.target, plan.devices.cpu.threads, self.host)

    def _another_can_take_over(self, error: DeviceError) -> bool:
        """Whether what failed is a GPU that `--device auto` chose, and not one that was named."""
        is_automatic = (
            self.plan.devices.gpu is not None and self.settings.placement.device == "auto"
        )
        return is_automatic and not isinstance(error, ClusterError)

    def _load_again(self, error: DeviceError) -> None:
        """Plan and load on the devices that there are now, or raise `error` if that does not fit.

        The context keeps its size, as running requests rely on it. Tensor-parallel shards keep
        their proportions, which decide the logits' last bits.
        """
        placement = self.settings.placement
        changes: dict[str, Any] = {"ctx_size": self.plan.limits.context}
        if placement.divides_tensors and not placement.target_layer_split:
            weights = shard_weights(self.plan.devices.shards, placement)
            changes["target_layer_split"] = ",".join(map(str, weights))
        cause = str(error).partition(";")[0]
        successor = None
        if self._another_can_take_over(error):
            assert self.plan.devices.gpu
            self._failed_backends.add(self.plan.devices.gpu.backend)
            successor = choose_gpu(placement, self._failed_backends)
            if not successor:
                changes |= {"device": "cpu", "moe_expert_cache_size": 0, "moe_expert_cache_mib": 0}
            log.warning("%s; %s takes over", cause, successor or "the CPU")
        else:
            log.warning("%s; loading it again", cause)

        settings = self.settings.changed(changes)
        plan = make_plan(self.file, settings, self.host.ledger, self._failed_backends)
        if not plan.fits or (self.plan.tower and not plan.tower):
            raise error
        try:
            self.programs = Programs(self.file, plan, settings, self.host)
        except DeviceError as next_error:
            if not (successor and plan.devices.gpu):
                raise
            self.plan = plan
            self._load_again(next_error)
            return
        self.plan = plan
        self.settings = settings

    def _recover(self, error: DeviceError) -> ModelRunner:
        """Give the engine a new runner after a device has failed in a step."""
        self.programs.close()
        self._load_again(error)
        return make_runner(self.file, self.plan, self.programs, self.settings)

    def logits(self, ids: Sequence[int], first: int = 0) -> NDArray[np.float32]:
        """For each position from `first` on, the logits of the token that follows it."""
        options = Options(max_tokens=0, temperature=0)
        self.engine.check(Request(ids, options))  # before anything is allocated for it
        logits = np.empty((len(ids) - first, self.tokenizer.size), np.float32)

        def store(position: int, outputs: Mapping[str, Rows]) -> None:
            if position >= first:
                logits[position - first] = outputs["logits"]

        self.engine.complete(Request(ids, options, on_row=store))
        return logits

    def embedder(self, pooling: str | None = None) -> Embedder:
        """What embeds texts with this model. By default it pools as the file says, or by mean."""
        pooling = pooling or file_pooling(self.file) or "mean"
        self.engine.check_process()
        with self._embeddings_lock:
            if self._is_closed:
                raise BusyError("the model has been closed")
            if pooling not in self._embeddings:
                self._embeddings[pooling] = DecoderEmbeddings(self, pooling)
            return self._embeddings[pooling].embedder

    def close(self) -> None:
        """Stop the engine, which frees the programs and gives their bytes back to the Host."""
        atexit.unregister(self.close)
        with self._embeddings_lock:
            self._is_closed = True
        while self._embeddings:  # Their programs read the weights of the engine's program.
            self._embeddings.popitem()[1].close()
        self.engine.close()
        if self.vision:
            self.vision.close()
        self.file.close()

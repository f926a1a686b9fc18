"""Embeddings from a model that also generates text.

A dense decoder on the CPU gets a second program over the same weights. That program packs whole
inputs as an encoder does, keeps no KV cache, and has no output layer. Any other decoder, and any
input that is too long for that program, passes through the engine as a prompt.
"""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from stretto.backends.cpu.program import CpuProgram, footprint
from stretto.backends.interface import RAM
from stretto.base import machine
from stretto.base.options import Options
from stretto.engine.request import Request
from stretto.graph.ops import Rows
from stretto.models.encoders.graphs import EncoderGraph, decoder_as_encoder
from stretto.planning.encoders import DEFAULT_LONGEST_INPUT, encoder_limits
from stretto.runtime.embedder import Embedder, run_packed
from stretto.runtime.packing import PackingRunner, Vectors
from stretto.text.encoder_inputs import EncoderInput, InputMaker

if TYPE_CHECKING:
    from stretto.runtime.model import Model


class DecoderEmbeddings:
    """A decoder's embedder for one kind of pooling. Its program is loaded by the first step."""

    def __init__(self, model: "Model", pooling: str) -> None:
        self._model = model
        self._pooling = pooling
        self._resources = ExitStack()
        context = model.plan.limits.context
        self._limits = encoder_limits(min(context, DEFAULT_LONGEST_INPUT), model.settings)
        self._width = model.plan.graph.outputs["hidden"].width
        runner = PackingRunner(self._run_step, self._width, model.settings.scheduler)
        maker = InputMaker(model.tokenizer, model.file.metadata, context)
        self.embedder = Embedder(model.file.path.stem, maker, runner, self._width, reranks=False)

    @cached_property
    def _packed(self) -> tuple[CpuProgram, EncoderGraph] | None:
        """The second program, if the model can have one and its workspace fits."""
        model = self._model
        plan = model.plan
        if not isinstance(model.program, CpuProgram) or model.file.adapters:
            return None
        encoder = decoder_as_encoder(model.file, plan.limits.context, self._pooling)
        if encoder is None:
            return None
        (stage,) = plan.stages
        own = (encoder.graph, self._limits, stage.residency)
        _, added = footprint([(stage.graph, stage.limits, stage.residency), own], plan.target)
        free = model.host.ledger.free(RAM, machine.available_memory())
        if added.total > free:
            return None
        self._resources.enter_context(model.host.ledger.reserve(RAM, added.total, free))
        pool = self._resources.enter_context(model.host.thread_pool(stage.device.threads))
        program = CpuProgram(
            encoder.graph, self._limits, plan.target, pool, stage.residency, model.program
        )
        self._resources.callback(program.close)
        return program, encoder

    def _run_step(self, inputs: Sequence[EncoderInput]) -> Vectors:
        if self._packed and max(len(each.ids) for each in inputs) <= self._limits.context:
            return run_packed(*self._packed, self._model.host.turns, inputs)
        return np.array([self._through_engine(each.ids) for each in inputs], np.float32)

    def _through_engine(self, ids: Sequence[int]) -> Rows:
        every_position = range(len(ids))
        pooled = {"mean": every_position, "cls": every_position[:1], "last": every_position[-1:]}
        positions = pooled[self._pooling]
        total = np.zeros(self._width)
        next_position = 0

        def add(position: int, row: Mapping[str, Rows]) -> None:
            nonlocal next_position
            if position == next_position:  # A preemption makes rows run again.
                next_position += 1
                if position in positions:
                    total[:] += row["hidden"]

        options = Options(max_tokens=0, temperature=0)
        self._model.engine.complete(Request(ids, options, on_row=add, needs_only_hidden=True))
        return total / len(positions)

    def close(self) -> None:
        self.embedder.runner.close()
        self._resources.close()

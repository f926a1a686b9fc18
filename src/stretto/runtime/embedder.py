"""Embedding and reranking as the server and the Python interface see them, for any model."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from numbers import Integral

import numpy as np

from stretto.backends.cpu.program import CpuProgram
from stretto.base.errors import InputError, ModelError
from stretto.base.pacing import Pause, never_pause
from stretto.base.turns import Turns
from stretto.graph.sampling import SamplingParams
from stretto.graph.step import Span
from stretto.models.encoders.graphs import EncoderGraph
from stretto.runtime.packing import PackingRunner, Vectors
from stretto.text.encoder_inputs import EncoderInput, InputMaker

_NO_SAMPLING = SamplingParams()


def run_packed(
    program: CpuProgram, encoder: EncoderGraph, turns: Turns, inputs: Sequence[EncoderInput]
) -> Vectors:
    """One forward pass over whole inputs, which lie end to end without padding."""
    step = [
        Span(
            each.ids,
            start=0,
            pages={},
            logits_indices={encoder.pooled_row(len(each.ids)): _NO_SAMPLING},
            second_text_start=each.second_text_start,
        )
        for each in inputs
    ]
    # A long input's step can take seconds, so other models get their turns in the middle of it.
    pieces = program.run_in_pieces(step)
    is_done = False
    while not is_done:
        with turns:
            for _ in pieces:
                if not turns.has_time_left:
                    break
            else:
                is_done = True
    for error in program.failed.values():
        raise error
    return program.outputs()["pooled"]


class Embedder:
    """Checks and tokenizes texts, and queues them with a runner."""

    def __init__(
        self, name: str, maker: InputMaker, runner: PackingRunner, width: int, *, reranks: bool
    ) -> None:
        self.runner = runner
        self.width = width
        self.reranks = reranks
        self._name = name
        self._maker = maker

    def texts(
        self,
        texts: Sequence[str],
        field: str,
        *,
        truncate: bool = False,
        most_tokens: int | None = None,
        pause: Pause = never_pause,
    ) -> list[EncoderInput]:
        """The inputs that embed these texts. Errors name the list as `field`."""
        if self.reranks:
            raise InputError(f"{self._name} is a reranker, and makes no embeddings", "model")

        def make(text: str) -> EncoderInput:
            return self._maker.single(text, truncate=truncate, pause=pause)

        return _all_inputs(make, texts, field, most_tokens)

    def pairs(
        self,
        query: str,
        documents: Sequence[str],
        *,
        truncate: bool = False,
        most_tokens: int | None = None,
        pause: Pause = never_pause,
    ) -> list[EncoderInput]:
        """The inputs that score each document against the query."""
        if not self.reranks:
            raise not_a_reranker(self._name)
        try:
            make = self._maker.pairs(query, truncate=truncate, pause=pause)
        except InputError as error:
            raise _named(error, "query", "query") from None
        return _all_inputs(make, documents, "documents", most_tokens)

    def submit(self, inputs: Sequence[EncoderInput]) -> Future[Vectors]:
        return self.runner.submit(inputs)

    def checked_dimensions(self, dimensions: object) -> int:
        if dimensions is None:
            return self.width
        is_integer = isinstance(dimensions, Integral) and not isinstance(dimensions, bool)
        if not (is_integer and dimensions in range(1, self.width + 1)):
            message = f"dimensions must be from 1 to {self.width}, which is this model's width"
            raise InputError(message, "dimensions")
        return int(str(dimensions))

    def unit_vectors(self, pooled: Vectors, dimensions: int) -> Vectors:
        """The first values of each vector, scaled to length 1."""
        vectors = self._finite(pooled)[:, :dimensions].astype(np.float64)
        lengths = np.sqrt(np.square(vectors).sum(axis=1, keepdims=True))
        return np.asarray(vectors / np.maximum(lengths, 1e-30), np.float32)

    def scores(self, pooled: Vectors) -> Vectors:
        return self._finite(pooled)[:, 0]

    def _finite(self, pooled: Vectors) -> Vectors:
        if not np.isfinite(pooled).all():
            raise ModelError(f"{self._name} gave values that are not finite; it may be damaged")
        return pooled


def not_a_reranker(name: str) -> InputError:
    return InputError(f"{name} is not a reranker; name a cross-encoder model", "model")


def _all_inputs(
    make: Callable[[str], EncoderInput], texts: Sequence[str], field: str, most_tokens: int | None
) -> list[EncoderInput]:
    inputs = []
    total = 0
    for number, text in enumerate(texts):
        try:
            inputs.append(make(text))
        except InputError as error:
            raise _named(error, f"{field}[{number}]", field) from None
        total += len(inputs[-1].ids)
        if most_tokens is not None and total > most_tokens:
            raise InputError(f"{field} may have {most_tokens} tokens in all", field)
    return inputs


def _named(error: InputError, place: str, field: str) -> InputError:
    error.args = (f"{place}: {error}",)
    error.field = field
    return error

"""Writing a quantised file with error feedback, one layer after another.

The float model runs the text once. After each layer, that layer's matrices are quantised and
written, and its weights and Hessians are freed.
"""

import logging
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from itertools import islice
from operator import call
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from stretto.base.errors import InputError, ModelError
from stretto.base.files import scratch_path
from stretto.calibration.layers import LayerRunner
from stretto.calibration.text import CHUNK_TOKENS, DEFAULT_CHUNKS, sequences_of
from stretto.calibration.watchers import SharedInput, watchers_of
from stretto.compat.ollama import plain_view
from stretto.formats.blocks import BlockFormat
from stretto.formats.held_file import HeldFile
from stretto.formats.model_file import ModelFile, Tensor
from stretto.graph.ops import Embed
from stretto.graph.program import Graph
from stretto.jit.pool import ThreadPool
from stretto.models import build_graph
from stretto.models.encoders import ENCODERS
from stretto.quantisers.feedback import Feedback
from stretto.quantisers.rows import quantise_with_feedback
from stretto.store.conversion import Conversion, row_slices
from stretto.store.convert import checked_output
from stretto.store.convert_formats import check_weighing_has_effect, chosen_formats, copied_blocks
from stretto.store.convert_gguf import from_gguf
from stretto.store.convert_writer import Job, Writer, writing
from stretto.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)

# A tied output layer is the embedding table too, where every column counts alike.
_TIED_FLOOR = 1.0


def write_calibrated(
    conversion: Conversion,
    path: Path,
    type: str,
    text: str,
    *,
    chunks: int = DEFAULT_CHUNKS,
    threads: int | None = None,
) -> None:
    """Write a file of this type, whole or not at all, with errors that this text hardly feels."""
    keys = conversion.keys
    architecture = keys.text("general.architecture")
    if conversion.is_drafter or architecture in ENCODERS:
        raise InputError(
            f"--calibration needs a model that generates text by itself, and {conversion.name} "
            "does not; leave it out, or give --imatrix",
            "calibration",
        )
    context = min(CHUNK_TOKENS, keys.under(architecture).integer("context_length", CHUNK_TOKENS))
    sequences = sequences_of(text, Tokenizer(keys), context, chunks)
    tokens = sum(map(len, sequences))
    check_weighing_has_effect(conversion, type)

    with checked_output(conversion, path, type) as temporary, ExitStack() as stack:
        source = conversion.source
        is_edited = any(output.edits for output in conversion.outputs.values())
        if source is None or is_edited:  # Only a GGUF file can run.
            floats = stack.enter_context(scratch_path(path))
            conversion = _through_file(conversion, floats, type, threads)
            assert conversion.source
            stack.callback(conversion.source.close)
        metadata = {**conversion.metadata, "stretto.conversion.calibration_tokens": tokens}
        conversion = replace(conversion, metadata=metadata)
        with writing(conversion, temporary, type, threads=threads, importance={}) as writer:
            assert conversion.source
            if conversion.source is source:
                writer.check_weights()  # In a layer, a NaN would spoil the inputs of all others.
            log.info("calibrating on %d tokens", tokens)
            graph = build_graph(plain_view(conversion.source), context)
            _Calibration(writer, conversion.source, graph).run(sequences)


def _through_file(conversion: Conversion, path: Path, type: str, threads: int | None) -> Conversion:
    """Write the model as F16, and return the conversion that makes a file of `type` from that.

    Blocks that the type copies stay as they are, so that they are not rounded a second time.
    """
    formats = chosen_formats(conversion, type, is_weighted=True)
    copied = {name: formats[name] for name in copied_blocks(conversion, formats)}
    with writing(conversion.fixed(copied), path, "F16", threads=threads, verb="preparing"):
        pass
    return from_gguf(path, conversion.name).fixed(formats)


class _Calibration:
    def __init__(self, writer: Writer, source: ModelFile, graph: Graph) -> None:
        self._writer = writer
        self._graph = graph
        self._stored: dict[HeldFile, list[Tensor]] = defaultdict(list)
        for tensor in sorted(source.tensors.values(), key=lambda tensor: tensor.offset):
            self._stored[tensor.file].append(tensor)
        self._tables = {op.table.name for op in graph.ops if isinstance(op, Embed)}

    def run(self, sequences: Sequence[list[int]]) -> None:
        executor = self._writer.executor
        with closing(ThreadPool(self._writer.threads)) as pool:
            runner = LayerRunner(self._graph, sequences, pool)
            for number, stage in enumerate(runner.stages):
                watchers = watchers_of(stage, lambda matrix: self._place(matrix) is not None)
                watched = [op for watcher in watchers for op in watcher.ops]
                with closing(runner.run(number, watched)) as batches:
                    for rows in batches:
                        work = [part for watcher in watchers for part in watcher.observe(rows)]
                        list(executor.map(call, work))
                inputs = (each for watcher in watchers for each in watcher.inputs())
                while some := list(islice(inputs, 2 * self._writer.threads)):
                    planned = list(executor.map(self._jobs, some))
                    self._writer.run(job for jobs in planned for job in jobs)

    def _place(self, matrix: Tensor) -> tuple[str, int, BlockFormat] | None:
        """The stored tensor, first row and new format of a matrix that is to be quantised.

        A matrix that the graph has transposed or cut into columns has no such place.
        """
        if type(matrix) is not Tensor:
            return None
        tensors = self._stored[matrix.file]
        stored = tensors[bisect_right(tensors, matrix.offset, key=lambda each: each.offset) - 1]
        format = self._writer.formats[stored.name]
        is_copied = format == stored.format
        if is_copied or stored.columns != matrix.columns or not isinstance(format, BlockFormat):
            return None
        return stored.name, (matrix.offset - stored.offset) // stored.row_bytes, format

    def _jobs(self, shared: SharedInput) -> list[Job]:
        """Factor the input's Hessian, and return the jobs that quantise its matrices."""
        places = {matrix: place for matrix in shared.matrices if (place := self._place(matrix))}
        if not places:
            return []
        hessian = shared.hessian()
        if not hessian.is_finite():
            raise ModelError(
                f"{self._writer.conversion.name}: on the calibration text, the input of "
                f"{shared.matrices[0].name} is not finite; convert without --calibration"
            )
        is_tied = any(matrix.name in self._tables for matrix in places)
        factored: dict[tuple[int, int], list[Feedback]] = {}
        jobs: list[Job] = []
        for matrix, (name, first_row, format) in places.items():
            grouping = (format.length, format.group)
            if grouping not in factored:
                spans = hessian.damped(_TIED_FLOOR) if is_tied else hessian.damped()
                factored[grouping] = [Feedback.of(span, format) for span in spans]
            jobs += _jobs_of(matrix, name, first_row, format, factored[grouping])
        return jobs


def _jobs_of(
    matrix: Tensor, name: str, first_row: int, format: BlockFormat, spans: list[Feedback]
) -> Iterator[Job]:
    def encode(piece: Tensor) -> NDArray[np.uint8]:
        return quantise_with_feedback(piece.values(), format, spans)

    for piece in row_slices(matrix):
        yield Job(name, range(first_row, first_row + piece.rows), partial(encode, piece))
        first_row += piece.rows

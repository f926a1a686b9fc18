"""Uploading step tables and submitting commands, for single steps and for bursts.

Kernels read a step's tokens, pages and sampling parameters from one buffer, `STEP`. The tables of a
burst are uploaded side by side, and each is copied into that buffer just before its step. So the
commands depend only on a step's shape, and the next ones can be recorded while the GPU is busy.
"""

from collections.abc import Callable, MutableMapping, Sequence
from typing import NamedTuple

import numpy as np

from stretto.backends.gpu.arrays import STEP, Array
from stretto.backends.gpu.driver import Buffer, CommandList, Dispatch, Driver, Readback, Region
from stretto.backends.gpu.tables import Table

_WORD_BYTES = 4
_MIN_TABLE_BYTES = 1024
# The first sizes of the two buffers. Each is replaced when a step needs more.
_STEP_BUFFER_BYTES = 1 << 18
_UPLOAD_BUFFER_BYTES = 1 << 20


class StepCommands(NamedTuple):
    """What a submission does for one step."""

    table: Region | None  # the uploaded table, or None if `STEP` holds it already
    dispatches: Sequence[Dispatch]
    fetched: Sequence[Region] = ()


class Submitter:
    """The queue of one program.

    It keeps the buffer of `STEP` in `buffers`, and calls `rebind` whenever it replaces that buffer.
    """

    def __init__(
        self, driver: Driver, buffers: MutableMapping[Array, Buffer], rebind: Callable[[], None]
    ) -> None:
        self._driver = driver
        self._buffers = buffers
        self._rebind = rebind
        self._step_bytes = _STEP_BUFFER_BYTES
        self._upload_bytes = _UPLOAD_BUFFER_BYTES
        buffers[STEP] = driver.allocate(self._step_bytes)
        self._uploads = driver.allocate(self._upload_bytes)
        self._recorded_ahead: tuple[Sequence[StepCommands], CommandList] | None = None

    def upload(self, tables: Sequence[Table]) -> list[Region]:
        """Upload the tables, and return where each lies.

        Their size is rounded up to a power of two, so that the same commands serve many steps.
        """
        longest = max(table.size for table in tables)
        size = max(_WORD_BYTES << (longest - 1).bit_length(), _MIN_TABLE_BYTES)
        if size > self._step_bytes:
            self._buffers[STEP] = self._reallocate(self._buffers[STEP], size)
            self._step_bytes = size
            self._rebind()
        if size * len(tables) > self._upload_bytes:
            self._uploads = self._reallocate(self._uploads, size * len(tables))
            self._upload_bytes = size * len(tables)

        words = np.zeros((len(tables), size // _WORD_BYTES), np.int32)
        for row, table in zip(words, tables, strict=True):
            table.write_to(row)
        self._driver.write(self._uploads, words)
        return [Region(self._uploads, index * size, size) for index in range(len(tables))]

    def _reallocate(self, buffer: Buffer, size: int) -> Buffer:
        self._take_recorded(())  # Those commands name the old buffer.
        self._driver.free(buffer)
        return self._driver.allocate(size)

    def _record(self, steps: Sequence[StepCommands]) -> CommandList:
        commands = self._driver.record(sum(each.size for step in steps for each in step.fetched))
        for step in steps:
            if step.table:
                commands.copy(step.table, self._buffers[STEP])
            commands.run(step.dispatches)
            commands.fetch(step.fetched)
        commands.finish()
        return commands

    def _take_recorded(self, steps: Sequence[StepCommands]) -> CommandList | None:
        """The commands that were recorded ahead, if they are for these steps."""
        if not self._recorded_ahead:
            return None
        expected, commands = self._recorded_ahead
        self._recorded_ahead = None
        if expected == steps:
            return commands
        self._driver.discard(commands)
        return None

    def submit_steps(self, steps: Sequence[StepCommands], *, records_ahead: bool) -> Readback:
        """Submit whole steps at once. With `records_ahead`, record them again while they run."""
        readback = self._driver.submit(self._take_recorded(steps) or self._record(steps))
        if records_ahead:
            self._recorded_ahead = (steps, self._record(steps))
        return readback

    def submit_in_chunks(self, step: StepCommands, chunk_size: int | None = None) -> Readback:
        """Submit a step, or a part of one, with at most `chunk_size` dispatches at a time."""
        table = step.table
        remaining = step.dispatches
        while chunk_size and len(remaining) > chunk_size:
            self._driver.submit(self._record([StepCommands(table, remaining[:chunk_size])]))
            table = None
            remaining = remaining[chunk_size:]
        return self._driver.submit(self._record([StepCommands(table, remaining, step.fetched)]))

    def close(self) -> None:
        self._recorded_ahead = None
        self._uploads = None

"""The expert cache: a layer's experts share fewer slots in RAM, and are read from the file.

A layer runs in waves: the experts that are in their slots work while the next ones are read. From
the system's page cache a read is work for a core, and so it is a task of the thread pool. From a
storage device it is waiting, and so it goes to reader threads, which also prefetch what the next
layer may need.
"""

import struct
import sys
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from stretto.backends.cpu.kernels.formula import BatchField
from stretto.backends.cpu.kernels.repack import FetchField
from stretto.backends.cpu.lowering.experts import Mixture
from stretto.backends.cpu.weights import Loader, Memory
from stretto.base import machine
from stretto.base.errors import ModelError
from stretto.formats.held_file import CAN_READ_AT
from stretto.formats.model_file import Stack, Tensor
from stretto.graph.experts import SKIPPED, Traffic
from stretto.memory.experts import ExpertSlots

READERS = 8  # threads, and so the reads that a storage device has in its queue
# Each time that so many bytes have been missed, the cache looks at where they came from. Reads
# count as waiting while more than `_SLOW_SHARE` of them came from a storage device.
_OBSERVED_BYTES = 32 << 20
_SLOW_SHARE = 0.2
_RUSAGE_BLOCK = 512  # bytes

# These are used for every layer of every step, where NumPy's indexing and enums are too slow.
_BATCH = struct.Struct(f"{BatchField.SIZE:d}i")
_FETCH = struct.Struct(f"{FetchField.SIZE:d}q")
_EXPERT = int(BatchField.EXPERT)
_HAS_FAILED = int(FetchField.HAS_FAILED)


@dataclass
class ExpertLayer:
    """One layer's slots, as the host sees them."""

    mixture: Mixture
    policy: ExpertSlots
    memory: Memory  # [slot][byte]
    routes: NDArray[np.float32]  # [row][rank], this step's experts
    forecast: NDArray[np.float32] | None  # the same, guessed for the next layer
    reading: dict[int, Future[None]] = field(default_factory=dict)  # by expert

    def places(self, expert: int) -> list[tuple[Tensor | Stack, Memory]]:
        """Each matrix of an expert that has a slot, with the memory for its panels."""
        slot = self.memory[self.policy.slot_of[expert]]
        parts = np.split(slot, self.mixture.slots.offsets[1:])
        stacks = self.mixture.op.stacks
        return [(stack[expert], part) for stack, part in zip(stacks, parts, strict=True)]


def _bytes_from_devices() -> int:
    """How much this process has read that was not in the page cache, or 0 if that is unknown."""
    if sys.platform == "win32":
        return 0
    import resource

    return _RUSAGE_BLOCK * resource.getrusage(resource.RUSAGE_SELF).ru_inblock


class ExpertCache:
    """Brings the experts that a step needs into their layers' slots, and has them run."""

    def __init__(self, layers: Sequence[ExpertLayer], loader: Loader) -> None:
        self.layers = layers
        self.traffic = Traffic()
        self._loader = loader
        self._readers = ThreadPoolExecutor(READERS, "stretto-reader", machine.confine)
        self._expert_bytes = [
            sum(stack[0].size for stack in layer.mixture.op.stacks) for layer in layers
        ]
        self._bytes_from_devices = _bytes_from_devices()
        self._unobserved_bytes = 0
        self._is_slow = False
        for layer in layers:
            stacks = layer.mixture.op.stacks
            for stack, descriptor in zip(stacks, layer.mixture.slots.descriptors, strict=True):
                descriptor[0] = loader.files.descriptor(stack.tensor.file)

    @property
    def waits_for_reads(self) -> bool:
        """Whether reads go to the reader threads, and not to the thread pool."""
        return self._is_slow or self._loader.files.is_direct or not CAN_READ_AT

    def run(
        self, number: int, rows: int, run_wave: Callable[[], None], has_forecast: bool
    ) -> dict[int, ModelError]:
        """Run all batches of layer `number`, reading each expert at most once.

        It returns the error of each row whose expert could not be read.
        """
        layer = self.layers[number]
        slots = layer.mixture.slots
        policy = layer.policy
        reading = layer.reading
        batches = slots.batches[: slots.batch_count[0]].tolist()
        uses: dict[int, int] = {}
        for _, batch_rows, expert, _ in batches:
            uses[expert] = uses.get(expert, 0) + batch_rows
        policy.note(uses, rows or 1)
        for expert in [e for e in reading if e not in uses]:  # The forecast was wrong about these.
            if reading[expert].cancel() or reading[expert].done():
                self._finish_read(number, expert)

        # Each expert that has yet to run is in one of these lists.
        ready = [e for e in uses if e in policy.slot_of and e not in reading]
        arriving = [expert for expert in reading if expert in uses]
        missing = policy.ranked(uses.keys() - policy.slot_of.keys())  # The most used come last.
        misses = len(uses) - len(ready)
        self.traffic.hits += len(ready)
        self.traffic.misses += misses
        self.traffic.prefetched += len(arriving)

        errors: dict[int, ModelError] = {}
        uses_readers = self.waits_for_reads
        max_in_flight = layer.routes.shape[1]  # as many experts as one row needs
        while ready or arriving or missing:
            to_fetch = []
            if missing:
                room = max(max_in_flight - len(arriving), 0)
                to_fetch = policy.admit(missing[:room], {*ready, *reading})
                missing = missing[len(to_fetch) :]
            if uses_readers:
                arriving += self._start_reads(number, to_fetch)
                to_fetch = []
            if has_forecast:  # These reads queue up behind this layer's own.
                self._prefetch(number + 1, rows)
                has_forecast = False

            if ready or to_fetch:
                ready_batches = [batch for batch in batches if batch[_EXPERT] in ready]
                failed = self._run_wave(layer, ready_batches, to_fetch, run_wave)
                ready = [expert for expert in to_fetch if expert not in failed]
                self.traffic.bytes_read += len(ready) * self._expert_bytes[number]
                arriving += self._start_reads(number, failed)  # A reader can say what is wrong.
            else:  # If no expert of this step is arriving, wrong guesses hold the slots.
                wait([reading[e] for e in arriving or reading], return_when=FIRST_COMPLETED)

            for expert in [expert for expert in reading if reading[expert].done()]:
                error = self._finish_read(number, expert)
                if expert in arriving:
                    arriving.remove(expert)
                    if error:
                        its_rows = np.nonzero(layer.routes[:rows] == expert)[0]
                        errors |= dict.fromkeys(its_rows.tolist(), error)
                    else:
                        ready.append(expert)

        self._unobserved_bytes += misses * self._expert_bytes[number]
        if self._unobserved_bytes > _OBSERVED_BYTES:
            self._observe_reads()
        return errors

    def _observe_reads(self) -> None:
        """Find out whether the latest misses came from the page cache or from a device."""
        total = _bytes_from_devices()
        self._is_slow = total - self._bytes_from_devices > _SLOW_SHARE * self._unobserved_bytes
        self._bytes_from_devices = total
        self._unobserved_bytes = 0

    def _prefetch(self, number: int, rows: int) -> None:
        """Start to read the likeliest experts of layer `number` that have no slot."""
        layer = self.layers[number]
        forecast = self.layers[number - 1].forecast
        assert forecast is not None
        likely = Counter(forecast[:rows].astype(int).ravel().tolist())
        del likely[SKIPPED]
        absent = [e for e, _ in likely.most_common() if e not in layer.policy.slot_of]
        busy = likely.keys() | layer.reading.keys()
        self._start_reads(number, layer.policy.admit(absent[: forecast.shape[1]], busy))

    def _run_wave(
        self,
        layer: ExpertLayer,
        batches: list[list[int]],
        to_fetch: list[int],
        run: Callable[[], None],
    ) -> list[int]:
        """Have the pool run these batches and fetch these experts. Returns the failed fetches."""
        slots = layer.mixture.slots
        slot_of = layer.policy.slot_of
        for n, (first_row, rows, expert, _) in enumerate(batches):
            slot = slot_of[expert]
            _BATCH.pack_into(slots.batches.data, n * _BATCH.size, first_row, rows, expert, slot)
        for n, expert in enumerate(to_fetch):
            _FETCH.pack_into(slots.fetches.data, n * _FETCH.size, expert, slot_of[expert], False)
        slots.batch_count[0] = len(batches)
        slots.fetch_count[0] = len(to_fetch)
        run()
        if to_fetch:
            try:
                self._loader.files.check_unchanged()
            except ModelError:  # The workers may have read another model's bytes.
                return to_fetch
        return [expert for n, expert in enumerate(to_fetch) if slots.fetches[n, _HAS_FAILED]]

    def _start_reads(self, number: int, experts: list[int]) -> list[int]:
        """Hand experts that have slots to the reader threads, and return those experts."""

        def read(places: list[tuple[Tensor | Stack, Memory]]) -> None:
            for matrix, panels in places:
                self._loader.load(matrix, panels)

        layer = self.layers[number]
        for expert in experts:
            layer.reading[expert] = self._readers.submit(read, layer.places(expert))
        return experts

    def _finish_read(self, number: int, expert: int) -> ModelError | None:
        """Account for a read that has ended. Unless it succeeded, the expert loses its slot."""
        future = self.layers[number].reading.pop(expert)
        error = None if future.cancelled() else future.exception()
        if future.cancelled() or error:
            self.layers[number].policy.drop(expert)
        else:
            self.traffic.bytes_read += self._expert_bytes[number]
        if error is None or isinstance(error, ModelError):
            return error
        raise error

    def close(self) -> None:
        self._readers.shutdown(cancel_futures=True)
        self.layers = []

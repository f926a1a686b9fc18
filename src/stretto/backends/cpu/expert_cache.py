"""Experts in slots that are backed by the file.

A layer runs in waves: the experts that are in their slots work while the next ones are read. From
the page cache a read is work for a core, and so it is a task of the workers. From a device it is
waiting, and so it goes to threads of its own, which also fetch what the next layer may need.
"""

import struct
import sys
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from stretto.backends.cpu.kernels.formula import Batch
from stretto.backends.cpu.kernels.repack import Fetching
from stretto.backends.cpu.lowering.experts import Mixture
from stretto.backends.cpu.weights import Loader, Memory
from stretto.base import machine
from stretto.base.errors import ModelError
from stretto.formats.held_file import CAN_READ_AT
from stretto.formats.model_file import Stack, Tensor
from stretto.graph.experts import SKIPPED, Traffic
from stretto.memory.experts import ExpertSlots

READERS = 8  # reads that a device has in its queue
# Reads count as waiting while this share of the bytes last missed came from a device.
_OBSERVED_BYTES, _SLOW_SHARE = 32 << 20, 0.2

_BATCH, _FETCHING = struct.Struct(f"{Batch.SIZE:d}i"), struct.Struct(f"{Fetching.SIZE:d}q")
_EXPERT, _HAS_FAILED = int(Batch.EXPERT), int(Fetching.HAS_FAILED)


@dataclass
class Layer:
    mixture: Mixture
    policy: ExpertSlots
    memory: Memory  # [slot][byte]
    routes: NDArray[np.float32]  # [row][rank], this step's experts
    forecast: NDArray[np.float32] | None  # the same, guessed for the next layer
    reading: dict[int, Future[None]] = field(default_factory=dict)

    def places(self, expert: int) -> list[tuple[Tensor | Stack, Memory]]:
        slot = self.memory[self.policy.slot_of[expert]]
        parts = np.split(slot, self.mixture.slots.offsets[1:])
        return [(s[expert], part) for s, part in zip(self.mixture.op.stacks, parts, strict=True)]


def _device_bytes() -> int:
    if sys.platform == "win32":
        return 0
    import resource

    return 512 * resource.getrusage(resource.RUSAGE_SELF).ru_inblock


class ExpertCache:
    def __init__(self, layers: Sequence[Layer], loader: Loader) -> None:
        self.layers, self.traffic, self._loader = layers, Traffic(), loader
        self._readers = ThreadPoolExecutor(READERS, "stretto-reader", machine.confine)
        self._sizes = [sum(s[0].size for s in layer.mixture.op.stacks) for layer in layers]
        self._device_bytes, self._unobserved, self._is_slow = _device_bytes(), 0, False
        for layer in layers:
            for stack, file in zip(layer.mixture.op.stacks, layer.mixture.slots.files, strict=True):
                file[0] = loader.files.descriptor(stack.tensor.file)

    @property
    def waits_for_reads(self) -> bool:
        return self._is_slow or self._loader.files.is_direct or not CAN_READ_AT

    def _prefetch(self, number: int, rows: int) -> None:
        """Start on the likeliest experts of layer `number` that have no slot."""
        layer, forecast = self.layers[number], self.layers[number - 1].forecast
        assert forecast is not None
        likely = Counter(forecast[:rows].astype(int).ravel().tolist())
        del likely[SKIPPED]
        absent = [e for e, _ in likely.most_common() if e not in layer.policy.slot_of]
        busy = likely.keys() | layer.reading.keys()
        self._start(number, layer.policy.admit(absent[: forecast.shape[1]], busy))

    def run(
        self, number: int, rows: int, run_wave: Callable[[], None], has_forecast: bool
    ) -> dict[int, ModelError]:
        """Run the layer's batches, reading each expert at most once. Returns the rows at fault."""
        layer, uses = self.layers[number], dict[int, int]()
        slots, policy, reading = layer.mixture.slots, layer.policy, layer.reading
        batches = slots.batches[: slots.batch_count[0]].tolist()
        for _, count, expert, _ in batches:
            uses[expert] = uses.get(expert, 0) + count
        policy.note(uses, rows or 1)
        for expert in [e for e in reading if e not in uses]:  # guesses that were wrong
            if reading[expert].cancel() or reading[expert].done():
                self._settle(number, expert)
        arriving = [expert for expert in reading if expert in uses]
        ready = [e for e in uses if e in policy.slot_of and e not in reading]
        missing = policy.ranked(uses.keys() - policy.slot_of.keys())  # so the most used stay
        misses = len(uses) - len(ready)
        self.traffic.hits += len(ready)
        self.traffic.misses += misses
        self.traffic.prefetched += len(arriving)

        faults: dict[int, ModelError] = {}
        waits, ranks = self.waits_for_reads, layer.routes.shape[1]
        while ready or arriving or missing:
            admitted = missing and policy.admit(
                missing[: max(ranks - len(arriving), 0)], {*ready, *reading}
            )
            missing = missing[len(admitted) :]
            if waits:
                arriving, admitted = arriving + self._start(number, admitted), []
            if has_forecast:  # behind this layer's own reads
                self._prefetch(number + 1, rows)
                has_forecast = False
            if ready or admitted:
                failed = self._wave(
                    layer, [b for b in batches if b[_EXPERT] in ready], admitted, run_wave
                )
                ready = [expert for expert in admitted if expert not in failed]
                self.traffic.bytes_read += len(ready) * self._sizes[number]
                arriving += self._start(number, failed)  # A thread can say what is wrong.
            else:  # With nothing of its own under way, wrong guesses hold the slots.
                wait([reading[e] for e in arriving or reading], return_when=FIRST_COMPLETED)
            for expert in [expert for expert in reading if reading[expert].done()]:
                fault = self._settle(number, expert)
                if expert in arriving:
                    arriving.remove(expert)
                    if fault:
                        at_fault = np.nonzero(layer.routes[:rows] == expert)[0]
                        faults |= dict.fromkeys(at_fault.tolist(), fault)
                    else:
                        ready.append(expert)
        self._unobserved += misses * self._sizes[number]
        if self._unobserved > _OBSERVED_BYTES:
            before, self._device_bytes = self._device_bytes, _device_bytes()
            self._is_slow = self._device_bytes - before > _SLOW_SHARE * self._unobserved
            self._unobserved = 0
        return faults

    def _wave(
        self, layer: Layer, batches: list[list[int]], fetched: list[int], run: Callable[[], None]
    ) -> list[int]:
        """Have the workers run these batches and fetch these experts. Returns those that failed."""
        slots, slot_of = layer.mixture.slots, layer.policy.slot_of
        for number, (first, count, expert, _) in enumerate(batches):
            _BATCH.pack_into(
                slots.batches.data, number * _BATCH.size, first, count, expert, slot_of[expert]
            )
        for number, expert in enumerate(fetched):
            _FETCHING.pack_into(
                slots.fetching.data, number * _FETCHING.size, expert, slot_of[expert], 0
            )
        slots.batch_count[0], slots.fetch_count[0] = len(batches), len(fetched)
        run()
        if fetched:
            try:
                self._loader.files.check_unchanged()
            except ModelError:  # The workers may have read another model's bytes.
                return fetched
        return [e for n, e in enumerate(fetched) if slots.fetching[n, _HAS_FAILED]]

    def _start(self, number: int, experts: list[int]) -> list[int]:
        def read(places: list[tuple[Tensor | Stack, Memory]]) -> None:
            for place in places:
                self._loader.load(*place)

        layer = self.layers[number]
        for expert in experts:
            layer.reading[expert] = self._readers.submit(read, layer.places(expert))
        return experts

    def _settle(self, number: int, expert: int) -> ModelError | None:
        """Of a read that has ended. Unless it succeeded, the expert loses its slot."""
        future = self.layers[number].reading.pop(expert)
        error = None if future.cancelled() else future.exception()
        if future.cancelled() or error:
            self.layers[number].policy.drop(expert)
        else:
            self.traffic.bytes_read += self._sizes[number]
        if error is None or isinstance(error, ModelError):
            return error
        raise error

    def close(self) -> None:
        self._readers.shutdown(cancel_futures=True)
        self.layers = []

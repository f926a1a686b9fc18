"""Experts in slots that are backed by the file.

A layer runs in waves: the experts that are in their slots work while the next ones are read. From
the page cache a read is work for a core, and so it is a task of the workers. From a device it is
waiting, and so it goes to threads of its own, which also fetch what the next layer may need.
"""

import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from stretto.backends.cpu.kernels.formula import Batch
from stretto.backends.cpu.kernels.repack import Fetching
from stretto.backends.cpu.lowering.experts import Mixture
from stretto.backends.cpu.weights import Loader, Memory
from stretto.base.errors import ModelError
from stretto.formats.model_file import Stack, Tensor
from stretto.formats.open_files import CAN_READ_AT
from stretto.graph.experts import SKIPPED
from stretto.memory.experts import ExpertSlots, Traffic

READERS = 8  # reads that a device has in its queue
_PATIENCE = 64  # layers with misses and no read from a device, before the workers read again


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


def _blocks_read() -> int:
    if sys.platform == "win32":
        return 0
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_inblock


class ExpertCache:
    def __init__(self, layers: Sequence[Layer], loader: Loader) -> None:
        self.layers, self.traffic, self._loader = layers, Traffic(), loader
        self._readers = ThreadPoolExecutor(READERS, "stretto-reader")
        self._sizes = [sum(s[0].size for s in layer.mixture.op.stacks) for layer in layers]
        self._blocks, self._patience = _blocks_read(), 0
        for layer in layers:
            for stack, file in zip(layer.mixture.op.stacks, layer.mixture.slots.files, strict=True):
                file[0] = loader.files.descriptor(stack.tensor.path)

    @property
    def waits_for_reads(self) -> bool:
        return self._patience > 0 or self._loader.files.is_direct or not CAN_READ_AT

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
        layer, batches = self.layers[number], defaultdict(list)
        slots, policy, reading = layer.mixture.slots, layer.policy, layer.reading
        listed = slots.batches[: slots.batch_count[0]].tolist()
        uses: dict[int, int] = defaultdict(int)
        for batch in listed:
            batches[batch[Batch.EXPERT]].append(batch)
            uses[batch[Batch.EXPERT]] += batch[Batch.ROWS]
        policy.note(uses, max(rows, 1))
        arriving = [expert for expert in reading if expert in uses]
        for expert in [e for e in reading if e not in uses]:  # guesses that were wrong
            if reading[expert].cancel() or reading[expert].done():
                self._settle(number, expert)
        ready = [e for e in uses if e in policy.slot_of and e not in reading]
        missing = policy.ranked(uses.keys() - policy.slot_of.keys())  # so the most used stay
        self.traffic.hits += len(ready)
        self.traffic.misses += len(missing) + len(arriving)
        self.traffic.prefetched += len(arriving)

        faults: dict[int, ModelError] = {}
        has_misses, waits = bool(missing or arriving), self.waits_for_reads
        while ready or arriving or missing:
            wave = missing[: max(layer.routes.shape[1] - len(arriving), 0)]
            admitted = policy.admit(wave, {*ready, *reading}) if wave else []
            del missing[: len(admitted)]
            if waits:
                self._start(number, admitted)
                arriving, admitted = arriving + admitted, []
            if has_forecast:  # behind this layer's own reads
                self._prefetch(number + 1, rows)
                has_forecast = False
            ready = self._wave(number, [b for e in ready for b in batches[e]], admitted, run_wave)
            arriving += [expert for expert in admitted if expert not in ready]
            if not (ready or arriving) and missing:  # Wrong guesses hold the slots.
                arriving = list(reading)
            if arriving and not ready:
                wait([reading[expert] for expert in arriving], return_when=FIRST_COMPLETED)
            for expert in [expert for expert in arriving if reading[expert].done()]:
                arriving.remove(expert)
                if fault := self._settle(number, expert):
                    at_fault = np.nonzero(layer.routes[:rows] == expert)[0]
                    faults |= dict.fromkeys(at_fault.tolist(), fault)
                else:
                    ready.append(expert)
        if has_misses:
            before, self._blocks = self._blocks, _blocks_read()
            self._patience = _PATIENCE if self._blocks > before else max(self._patience - 1, 0)
        return faults

    def _wave(
        self, number: int, batches: list[list[int]], fetched: list[int], run: Callable[[], None]
    ) -> list[int]:
        """Have the workers run these batches and fetch these experts. Returns those that came."""
        slots, slot_of = self.layers[number].mixture.slots, self.layers[number].policy.slot_of
        if not (batches or fetched):
            return []
        for batch in batches:
            batch[Batch.SLOT] = slot_of[batch[Batch.EXPERT]]
        if batches:
            slots.batches[: len(batches)] = batches
        if fetched:
            slots.fetching[: len(fetched)] = [(expert, slot_of[expert], 0) for expert in fetched]
        slots.batch_count[0], slots.fetch_count[0] = len(batches), len(fetched)
        run()
        if not fetched:
            return []
        failed = slots.fetching[: len(fetched), Fetching.HAS_FAILED].tolist()
        came = [
            expert for expert, has_failed in zip(fetched, failed, strict=True) if not has_failed
        ]
        self.traffic.bytes_read += len(came) * self._sizes[number]
        self._start(number, [e for e in fetched if e not in came])  # which can say what is wrong
        return came

    def _start(self, number: int, experts: list[int]) -> None:
        def read(places: list[tuple[Tensor | Stack, Memory]]) -> None:
            for place in places:
                self._loader.load(*place)

        layer = self.layers[number]
        for expert in experts:
            layer.reading[expert] = self._readers.submit(read, layer.places(expert))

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

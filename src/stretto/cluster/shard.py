"""Shards on Ray: an actor that holds one device's programs, and their proxies in the engine."""

import io
import pickle
import queue
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stretto.backends.cpu.backend import CPU
from stretto.backends.interface import Device, LoadOptions, Stage
from stretto.base.errors import ClusterError, ModelError, StrettoError
from stretto.cluster import identity
from stretto.cluster.session import NO_START, START_SECONDS, connect, pinned_to
from stretto.formats.held_file import HeldFile
from stretto.graph.cache_kinds import CacheKind
from stretto.graph.experts import Traffic
from stretto.graph.ops import AllReduce, Exchange, Rows
from stretto.graph.program import Graph, copy_outputs
from stretto.graph.step import Kept, Step
from stretto.jit.pool import ThreadPool
from stretto.jit.targets import choose_target


class StepResult(NamedTuple):
    """What an actor sends back after a step."""

    outputs: dict[str, Rows]
    failed: dict[int, StrettoError]
    traffic: Traffic


def _pickle_stages(stages: Sequence[Stage]) -> tuple[bytes, set[HeldFile]]:
    """The stages as bytes, and the files that they name. The node finds its own copy of each."""
    files: set[HeldFile] = set()

    class Pickler(pickle.Pickler):
        """Writes a model's open file as its path."""

        def persistent_id(self, value: object) -> str | None:
            if not isinstance(value, HeldFile):
                return None
            files.add(value)
            return str(value.path)

    # All ops go first, each after its inputs, so that pickle does not recurse through the layers.
    ends = [op for stage in stages for op in (*stage.graph.outputs.values(), *stage.graph.borrowed)]
    ops_in_order = Graph({str(index): op for index, op in enumerate(ends)}).ops
    data = io.BytesIO()
    Pickler(data).dump((ops_in_order, stages))
    return data.getvalue(), files


def _unpickle_stages(data: bytes, local_files: Mapping[str, HeldFile]) -> list[Stage]:
    class Unpickler(pickle.Unpickler):
        """Replaces each path with this node's own copy of the file."""

        def persistent_load(self, name: str) -> HeldFile:
            return local_files[name]

    _, stages = Unpickler(io.BytesIO(data)).load()
    return list(stages)


class _SuspendedStep:
    """A tensor-parallel step, which runs in a thread and pauses at each all-reduce."""

    def __init__(self, shard: "Shard", index: int, step: Step) -> None:
        self._results: queue.SimpleQueue[Rows | StepResult | Exception] = queue.SimpleQueue()
        self._sums: queue.SimpleQueue[Rows | None] = queue.SimpleQueue()
        shard.programs[index].exchange = self._all_reduce
        self._thread = threading.Thread(target=self._run, args=(shard, index, step), daemon=True)
        self._thread.start()

    def _run(self, shard: "Shard", index: int, step: Step) -> None:
        try:
            self._results.put(shard.run(index, step, {}))
        except Exception as error:
            self._results.put(error)

    def _all_reduce(self, rows: Rows) -> Rows:
        self._results.put(np.array(rows))
        total = self._sums.get()
        if total is None:
            raise StrettoError("the step was abandoned because another shard failed")
        return total

    def wait(self) -> Rows | StepResult:
        """Wait for the step's next partial sum, or for its result if it has finished."""
        result = self._results.get()
        if isinstance(result, Exception):
            raise result
        return result

    def resume(self, total: Rows) -> None:
        self._sums.put(total)

    def abandon(self) -> None:
        """End the step, if it has not finished."""
        self._sums.put(None)
        self._thread.join()


class Shard:
    """The Ray actor. Its programs are named by their index, and live until it is killed."""

    def locate(self, version: str, files: Any) -> None:
        self._files = identity.locate(version, files)

    def load(self, data: bytes, cpu_target: str, threads: int) -> list[dict[CacheKind, int]]:
        """Load the pickled stages, and return each program's page sizes."""
        self._resources = ExitStack()
        pool = self._resources.enter_context(closing(ThreadPool(threads)))
        stages = _unpickle_stages(data, self._files)
        options = LoadOptions(choose_target(cpu_target), pool)
        self.programs = self._resources.enter_context(CPU.load(stages, options))
        self._suspended: _SuspendedStep | None = None
        return [program.page_bytes for program in self.programs]

    def call(self, index: int, method: str, *arguments: Any) -> Any:
        return getattr(self.programs[index], method)(*arguments)

    def run(self, index: int, step: Step, inputs: Mapping[str, Rows]) -> StepResult:
        program = self.programs[index]
        outputs = copy_outputs(step, program.run(step, inputs))
        return StepResult(outputs, program.failed, program.traffic)

    def begin(self, index: int, step: Step) -> Rows | StepResult:
        """Start a tensor-parallel step, and return its first partial sum."""
        if self._suspended:
            self._suspended.abandon()
        self._suspended = _SuspendedStep(self, index, step)
        return self._suspended.wait()

    def resume(self, total: Rows) -> Rows | StepResult:
        """Go on with the all-reduced sum. Return the next partial sum, or at last the result."""
        assert self._suspended
        self._suspended.resume(total)
        return self._suspended.wait()


class RemoteDevice:
    """The engine's handle of an actor, which starts and loads in the background."""

    def __init__(
        self, device: Device, stages: Sequence[Stage], cpu_target: str, address: str | None
    ) -> None:
        self._ray = ray = connect(address)
        self._description = f"{device.name} on {device.memory_domain}"
        self.stages = stages
        data, files = _pickle_stages(stages)
        # A Ray that Stretto starts itself counts no cores, so its actors claim none.
        options: dict[str, Any] = {"num_cpus": 0}
        if device.node:
            strategy = pinned_to(ray, device.node)
            options = {"num_cpus": device.threads, "scheduling_strategy": strategy}
        self.actor = ray.remote(Shard).options(**options).remote()
        self._located = self.actor.locate.remote(identity.version(), identity.describe(files))
        self._loaded = self.actor.load.remote(data, cpu_target, device.threads)

    def programs(self) -> list["RemoteProgram"]:
        """Wait until the actor has loaded, and return a proxy for each stage's program."""
        try:
            with self._translated_errors():
                self._ray.get(self._located, timeout=START_SECONDS)
        except ModelError as error:
            raise ModelError(f"{self._description} {error}") from None
        except TimeoutError:
            raise ClusterError(f"{self._description} {NO_START}") from None
        with self._translated_errors():
            page_sizes = self._ray.get(self._loaded)
        return [
            RemoteProgram(self, index, stage.graph, page_sizes[index])
            for index, stage in enumerate(self.stages)
        ]

    @contextmanager
    def _translated_errors(self) -> Iterator[None]:
        """Raise the actor's own errors as they were, and Ray's as `ClusterError`."""
        errors = self._ray.exceptions
        try:
            yield
        except errors.RayTaskError as error:
            raise error.cause from None
        except errors.GetTimeoutError:
            raise TimeoutError from None
        except errors.RayError as error:
            last_line = str(error).strip().rpartition("\n")[2]
            raise ClusterError(f"{self._description} was lost: {last_line:.200}") from error

    def ask(self, method: str, *arguments: Any) -> Any:
        """Call a method of the actor, and wait for its result."""
        with self._translated_errors():
            return self._ray.get(getattr(self.actor, method).remote(*arguments))

    def close(self) -> None:
        if self._ray.is_initialized():  # Otherwise the call would start Ray again.
            with suppress(self._ray.exceptions.RayError):
                self._ray.kill(self.actor)


class RemoteProgram:
    """A proxy for one of an actor's programs."""

    def __init__(
        self, device: RemoteDevice, index: int, graph: Graph, page_bytes: dict[CacheKind, int]
    ) -> None:
        self._device = device
        self._index = index
        self._is_tensor_parallel = any(isinstance(op, AllReduce) for op in graph.ops)
        self.page_bytes = page_bytes
        self.failed: dict[int, StrettoError] = {}
        self.traffic = Traffic()
        self.exchange: Exchange = lambda rows: rows

    def run(self, step: Step, inputs: Mapping[str, Rows] | None = None) -> Mapping[str, Rows]:
        if self._is_tensor_parallel:
            result = self._device.ask("begin", self._index, step)
            while isinstance(result, np.ndarray):
                result = self._device.ask("resume", self.exchange(result))
        else:
            result = self._device.ask("run", self._index, step, dict(inputs or {}))
        self.failed = result.failed
        self.traffic = result.traffic
        return dict(result.outputs)

    def commit(self, kept: Kept) -> None:
        self._device.ask("call", self._index, "commit", kept)

    def read_page(self, kind: CacheKind, page: int) -> NDArray[np.uint8]:
        return np.array(self._device.ask("call", self._index, "read_page", kind, page))

    def write_page(self, kind: CacheKind, page: int, data: NDArray[np.uint8]) -> None:
        self._device.ask("call", self._index, "write_page", kind, page, data)

    def close(self) -> None:
        """The program ends when its `RemoteDevice` is closed."""

"""A site's programs in an actor, and the stand-ins through which the engine calls them."""

import io
import pickle
import queue
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stretto.backends.cpu.program import CpuProgram
from stretto.backends.devices import Device, Stage
from stretto.base.errors import ClusterError, ModelError, StrettoError
from stretto.cluster import identity
from stretto.cluster.session import connect, pinned_to
from stretto.formats.held_file import HeldFile
from stretto.graph.cache_kinds import CacheKind
from stretto.graph.experts import Traffic
from stretto.graph.ops import AllReduce, Exchange, Rows
from stretto.graph.program import Graph, shown
from stretto.graph.step import Kept, Step
from stretto.jit.pool import ThreadPool
from stretto.jit.targets import choose_target

START_SECONDS = 60  # for a busy node to start a process. Its cores were free when it was chosen.
NO_START = (
    f"did not start within {START_SECONDS} s: the node is overloaded, or its cores were taken"
)

Result = tuple[dict[str, Rows], dict[int, StrettoError], Traffic]


def _packed(stages: Sequence[Stage]) -> tuple[bytes, set[HeldFile]]:
    """With each file as a name that the node resolves for itself."""
    files: set[HeldFile] = set()

    class Packer(pickle.Pickler):
        def persistent_id(self, value: object) -> str | None:
            if not isinstance(value, HeldFile):
                return None
            files.add(value)
            return str(value.path)

    # With inputs before what reads them, pickle never goes deep.
    ends = (op for stage in stages for op in (*stage.graph.outputs.values(), *stage.graph.borrowed))
    ordered = Graph({str(n): op for n, op in enumerate(ends)}).ops
    Packer(data := io.BytesIO()).dump((ordered, [(s.graph, s.limits, s.residency) for s in stages]))
    return data.getvalue(), files


class Shard:
    """The actor. A step that exchanges sums runs in a thread, from one exchange to the next."""

    def locate(self, version: str, files: Any) -> None:
        self._files = identity.locate(version, files)

    def load(self, data: bytes, cpu_target: str, threads: int) -> list[dict[CacheKind, int]]:
        files = self._files

        class Unpacker(pickle.Unpickler):
            def persistent_load(self, name: str) -> HeldFile:
                return files[name]

        pool = ThreadPool(threads)
        self._programs: list[CpuProgram] = []
        for graph, limits, residency in Unpacker(io.BytesIO(data)).load()[1]:
            lender = next(iter(self._programs), None)
            self._programs.append(
                CpuProgram(graph, limits, choose_target(cpu_target), pool, residency, lender)
            )
        self._running: threading.Thread | None = None
        return [program.page_bytes for program in self._programs]

    def call(self, number: int, method: str, *arguments: Any) -> Any:
        return getattr(self._programs[number], method)(*arguments)

    def run(self, number: int, step: Step, inputs: Mapping[str, Rows]) -> Result:
        program = self._programs[number]
        return shown(step, program.run(step, inputs)), program.failed, program.traffic

    def begin(self, number: int, step: Step) -> Rows | Result:
        """Its first part of a sum. `resume` yields the next, and at last the result."""
        if self._running:  # That step has failed elsewhere.
            self._sums.put(None)
            self._running.join()
        parts, sums = queue.SimpleQueue[Any](), queue.SimpleQueue[Rows | None]()

        def exchange(rows: Rows) -> Rows:
            parts.put(np.array(rows))
            if (total := sums.get()) is None:
                raise StrettoError("the step was given up")
            return total

        def work() -> None:
            try:
                parts.put(self.run(number, step, {}))
            except Exception as error:
                parts.put(error)

        self._programs[number].exchange, self._parts = exchange, parts
        self._sums: queue.SimpleQueue[Rows | None] = sums
        self._running = threading.Thread(target=work, daemon=True)
        self._running.start()
        return self._next()

    def resume(self, total: Rows) -> Rows | Result:
        self._sums.put(total)
        return self._next()

    def _next(self) -> Rows | Result:
        if isinstance(part := self._parts.get(), Exception):
            raise part
        result: Rows | Result = part
        return result


class RemoteDevice:
    """Starting and loading go on in the background until `programs` is called."""

    def __init__(
        self, site: Device, stages: Sequence[Stage], cpu_target: str, address: str | None
    ) -> None:
        self._ray = ray = connect(address)
        self._site, self._stages, (data, files) = site, stages, _packed(stages)
        pinned = site.node and pinned_to(ray, site.node)
        options = {"num_cpus": site.threads if site.node else 0, "scheduling_strategy": pinned}
        self.actor = ray.remote(Shard).options(**options).remote()
        self._located = self.actor.locate.remote(identity.version(), identity.describe(files))
        self._loaded = self.actor.load.remote(data, cpu_target, site.threads)

    def programs(self) -> list["RemoteProgram"]:
        where = f"{self._site.name} on {self._site.memory_domain}"
        try:
            with self._guarded():
                self._ray.get(self._located, timeout=START_SECONDS)
        except ModelError as error:
            raise ModelError(f"{where} {error}") from None
        except TimeoutError:
            raise ClusterError(f"{where} {NO_START}") from None
        with self._guarded():
            sizes = self._ray.get(self._loaded)
        return [
            RemoteProgram(self, n, *each)
            for n, each in enumerate(zip(self._stages, sizes, strict=True))
        ]

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        errors = self._ray.exceptions
        try:
            yield
        except errors.RayTaskError as error:
            raise error.cause from None
        except errors.GetTimeoutError:
            raise TimeoutError from None
        except errors.RayError as error:
            said = str(error).strip().rpartition("\n")[2]
            raise ClusterError(
                f"{self._site.name} on {self._site.memory_domain} was lost: {said:.200}"
            ) from error

    def ask(self, method: str, *arguments: Any) -> Any:
        with self._guarded():
            return self._ray.get(getattr(self.actor, method).remote(*arguments))

    def close(self) -> None:
        if self._ray.is_initialized():  # A call would start it again.
            with suppress(self._ray.exceptions.RayError):
                self._ray.kill(self.actor)


class RemoteProgram:
    def __init__(
        self, site: RemoteDevice, number: int, stage: Stage, page_bytes: dict[CacheKind, int]
    ) -> None:
        self._site, self._number, self.page_bytes = site, number, page_bytes
        self._exchanges = any(isinstance(op, AllReduce) for op in stage.graph.ops)
        self.failed: dict[int, StrettoError] = {}
        self.traffic = Traffic()
        self.exchange: Exchange = lambda rows: rows

    def run(self, step: Step, inputs: Mapping[str, Rows] | None = None) -> Mapping[str, Rows]:
        if self._exchanges:
            result = self._site.ask("begin", self._number, step)
            while isinstance(result, np.ndarray):
                result = self._site.ask("resume", self.exchange(result))
        else:
            result = self._site.ask("run", self._number, step, dict(inputs or {}))
        outputs, self.failed, self.traffic = result
        return dict(outputs)

    def commit(self, kept: Kept) -> None:
        self._site.ask("call", self._number, "commit", kept)

    def read_page(self, kind: CacheKind, page: int) -> NDArray[np.uint8]:
        return np.array(self._site.ask("call", self._number, "read_page", kind, page))

    def write_page(self, kind: CacheKind, page: int, data: NDArray[np.uint8]) -> None:
        self._site.ask("call", self._number, "write_page", kind, page, data)

    def close(self) -> None:
        """Its site ends it."""

"""Copies of a web application on Ray Serve, which restarts any that dies."""

import asyncio
import logging
import threading
import time
import uuid
from collections import Counter
from collections.abc import (
    AsyncGenerator,
    AsyncIterator,
    Callable,
    Mapping,
    MutableMapping,
    Sequence,
)
from contextlib import AbstractContextManager, suppress
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import Any

from stretto.backends.interface import Device
from stretto.base import machine
from stretto.base.errors import ClusterError, ModelError, StrettoError
from stretto.cluster import identity
from stretto.cluster.session import NO_START, START_SECONDS, confine_replica, connect
from stretto.formats.held_file import HeldFile

log = logging.getLogger(__name__)

Message = MutableMapping[str, Any]  # of ASGI
# Given the node's own model file and its threads, it opens the application.
Factory = Callable[[Path, int], AbstractContextManager[Any]]

_ANSWER_SECONDS = 5  # for a replica to take a request
_HEALTH_SECONDS = 1


class Owner:
    """An actor that ends with the process that made it. Serve's own would outlive that."""

    async def wait(self) -> None:
        await asyncio.Event().wait()


def _end_with(owner: Any) -> None:
    import ray
    from ray import serve

    name = serve.get_replica_context().app_name

    def watch() -> None:
        with suppress(ray.exceptions.RayError):
            ray.get(owner.wait.remote())
        serve.delete(name)

    threading.Thread(target=watch, daemon=True).start()


class Replica:
    """A mistake in loading is kept for `report`: Serve would try again, and bury the message."""

    def __init__(
        self, factory: Factory, version: str, files: Any, owner: Any, threads: int, memory: int
    ) -> None:
        confine_replica()
        _end_with(owner)
        machine.limit_memory(memory)
        self._open: Callable[[], Any] = lambda: factory(
            next(iter(identity.locate(version, files).values())).path, threads
        )
        self._load()

    def _load(self) -> None:
        self._fault, self._said = "", BufferingHandler(1000)
        own = logging.getLogger("stretto")
        own.setLevel(logging.INFO)
        own.addHandler(self._said)
        try:
            self._opened = self._open()
            self._app = self._opened.__enter__()
        except (StrettoError, OSError) as error:
            self._fault = str(error)
        own.removeHandler(self._said)

    def report(self, tries_again: bool = False) -> tuple[str, list[str]]:
        """Any fault, and what was logged while it loaded."""
        if self._fault and tries_again:
            self._load()
        return self._fault, [record.getMessage() for record in self._said.buffer]

    async def answer(self, scope: Mapping[str, Any], body: bytes) -> AsyncIterator[Message]:
        """An empty message says that it has the request."""
        if self._fault:
            raise ModelError(self._fault)
        received, sent = asyncio.Queue[Message](), asyncio.Queue[Message | None]()
        received.put_nowait({"type": "http.request", "body": body})
        task = asyncio.create_task(self._app(dict(scope), received.get, sent.put))
        task.add_done_callback(lambda _: sent.put_nowait(None))
        try:
            yield {}
            while message := await sent.get():
                yield message
        finally:
            for _ in range(2):  # Both the answers and a streamed response listen.
                received.put_nowait({"type": "http.disconnect"})


class Replicas:
    """Each is an application of its own, so that a request can be sent to a chosen one."""

    def __init__(
        self, factory: Factory, paths: Sequence[Path], sites: Sequence[Device], address: str | None
    ) -> None:
        self._ray, self._sites = connect(address), sites
        from ray import serve

        quiet = {"log_level": "ERROR", "enable_access_log": False}
        logging.getLogger("ray.serve").addFilter(lambda record: record.levelno > logging.ERROR)
        serve.start(proxy_location="Disabled", logging_config=quiet)
        self._serve, prefix = serve, f"stretto-{uuid.uuid4().hex[:8]}"
        self._names = [f"{prefix}-{number}" for number in range(len(sites))]
        self._owner = self._ray.remote(num_cpus=0)(Owner).remote()
        sharers = Counter(site.memory_domain for site in sites)
        arguments = (
            factory,
            identity.version(),
            identity.describe(map(HeldFile, paths)),
            self._owner,
        )
        targets = [
            serve.RunTarget(
                self._deployment(site).bind(
                    *arguments, site.threads, site.memory // sharers[site.memory_domain]
                ),
                name,
                None,
                quiet,
            )
            for name, site in zip(self._names, sites, strict=True)
        ]
        try:
            self._handles = serve.run_many(targets, wait_for_applications_running=False)
            self._await_start()
        except BaseException:
            self.close()
            raise

    def _deployment(self, site: Device) -> Any:
        return self._serve.deployment(
            Replica,
            max_ongoing_requests=1 << 16,  # Its engine has the queue.
            health_check_period_s=_HEALTH_SECONDS,
            graceful_shutdown_wait_loop_s=0.1,
            ray_actor_options={"num_cpus": site.threads if site.node else 0},
        )

    def _await_start(self) -> None:
        """Loading may take long, but finding cores must not."""
        started = time.monotonic()
        while waiting := [
            a
            for name, a in self._serve.status().applications.items()
            if name in self._names and a.status != "RUNNING"
        ]:
            said = " ".join(d.message for each in waiting for d in each.deployments.values())
            if any(each.status == "DEPLOY_FAILED" for each in waiting):
                raise ClusterError(
                    f"a replica could not start: {said.strip().splitlines()[-1]:.300}"
                )
            if time.monotonic() - started > START_SECONDS and "to be scheduled" in said:
                raise ClusterError(f"a replica {NO_START}")
            time.sleep(0.2)
        for number, handle in enumerate(self._handles):
            fault, lines = handle.report.remote().result()
            if fault:
                raise ModelError(f"replica {number}: {fault}")
            for line in () if number else lines:
                log.info("%s", line)

    def __len__(self) -> int:
        return len(self._sites)

    async def is_well(self, number: int) -> bool:
        response = self._handles[number].report.remote(True)
        try:
            async with asyncio.timeout(_ANSWER_SECONDS):
                return not (await response)[0]
        except Exception:
            response.cancel()
            return False

    async def ask(
        self, number: int, scope: Mapping[str, Any], body: bytes
    ) -> AsyncGenerator[Message, None]:
        """The messages of its response. If the iterator is closed, the client has left."""
        messages = self._handles[number].options(stream=True).answer.remote(scope, body)
        try:
            async with asyncio.timeout(_ANSWER_SECONDS):
                await anext(messages)
            async for message in messages:
                yield message
        except Exception as error:
            raise ClusterError(f"replica {number} was lost; it is being started again") from error
        finally:
            messages.cancel()

    def close(self) -> None:
        for name in self._names:
            self._serve.delete(name)

"""Data parallelism: replicas of the whole server on Ray Serve, which restarts any that dies."""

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
from typing import Any, TypeAlias

from stretto.backends.interface import Device
from stretto.base import machine
from stretto.base.errors import ClusterError, ModelError, StrettoError
from stretto.cluster import identity
from stretto.cluster.session import NO_START, START_SECONDS, confine_replica, connect
from stretto.formats.held_file import HeldFile

log = logging.getLogger(__name__)

Message: TypeAlias = MutableMapping[str, Any]  # an ASGI message
# Opens the ASGI application, given the node's own copy of the model file and a number of threads.
Factory: TypeAlias = Callable[[Path, int], AbstractContextManager[Any]]

_ACCEPT_SECONDS = 5  # for a replica to take a request
_HEALTH_CHECK_SECONDS = 1
_POLL_SECONDS = 0.2
_MAX_LOG_LINES = 1000  # that are kept from loading
_QUIET = {"log_level": "ERROR", "enable_access_log": False}


class Owner:
    """An actor that ends with the process that made it, as Ray Serve's replicas do not."""

    async def wait(self) -> None:
        await asyncio.Event().wait()


def _end_with(owner: Any) -> None:
    """Have this replica delete itself when its `Owner` has ended."""
    import ray
    from ray import serve

    name = serve.get_replica_context().app_name

    def watch() -> None:
        with suppress(ray.exceptions.RayError):
            ray.get(owner.wait.remote())
        serve.delete(name)

    threading.Thread(target=watch, daemon=True).start()


class Replica:
    """One copy of the server, in an actor.

    An error in loading is kept for `report`. If it were raised, Ray Serve would try again and bury
    the message.
    """

    def __init__(
        self, factory: Factory, version: str, files: Any, owner: Any, threads: int, memory: int
    ) -> None:
        confine_replica()
        _end_with(owner)
        machine.limit_memory(memory)
        self._factory = factory
        self._version = version
        self._files = files
        self._threads = threads
        self._load()

    def _load(self) -> None:
        self._error = ""
        self._log = BufferingHandler(_MAX_LOG_LINES)
        logger = logging.getLogger("stretto")
        logger.setLevel(logging.INFO)
        logger.addHandler(self._log)
        try:
            model_file, *_ = identity.locate(self._version, self._files).values()
            self._app_context = self._factory(model_file.path, self._threads)
            self._app = self._app_context.__enter__()
        except (StrettoError, OSError) as error:
            self._error = str(error)
        logger.removeHandler(self._log)

    def report(self, retry: bool = False) -> tuple[str, list[str]]:
        """The error in loading, if any, and what was logged. With `retry` it loads again first."""
        if self._error and retry:
            self._load()
        return self._error, [record.getMessage() for record in self._log.buffer]

    async def answer(self, scope: Mapping[str, Any], body: bytes) -> AsyncIterator[Message]:
        """Yield an empty message, to say that the request is taken, and then the response's."""
        if self._error:
            raise ModelError(self._error)
        incoming: asyncio.Queue[Message] = asyncio.Queue()
        outgoing: asyncio.Queue[Message | None] = asyncio.Queue()
        incoming.put_nowait({"type": "http.request", "body": body})
        task = asyncio.create_task(self._app(dict(scope), incoming.get, outgoing.put))
        task.add_done_callback(lambda _: outgoing.put_nowait(None))
        try:
            yield {}
            while message := await outgoing.get():
                yield message
        finally:
            # Both the generation and a streamed response wait for a disconnect.
            for _ in range(2):
                incoming.put_nowait({"type": "http.disconnect"})


class Replicas:
    """A replica on each device. The first of `paths` is the model's main file.

    Each is a Ray Serve application of its own, so that a request can be sent to a chosen one.
    """

    def __init__(
        self,
        factory: Factory,
        paths: Sequence[Path],
        devices: Sequence[Device],
        address: str | None,
    ) -> None:
        ray = connect(address)
        from ray import serve

        logging.getLogger("ray.serve").addFilter(lambda record: record.levelno > logging.ERROR)
        serve.start(proxy_location="Disabled", logging_config=_QUIET)
        self._serve = serve
        prefix = f"stretto-{uuid.uuid4().hex[:8]}"
        self._names = [f"{prefix}-{number}" for number in range(len(devices))]
        self._owner = ray.remote(num_cpus=0)(Owner).remote()

        files = identity.describe(map(HeldFile, paths))
        replicas_in = Counter(device.memory_domain for device in devices)
        targets = []
        for name, device in zip(self._names, devices, strict=True):
            memory = device.memory // replicas_in[device.memory_domain]
            application = self._deployment(device).bind(
                factory, identity.version(), files, self._owner, device.threads, memory
            )
            targets.append(
                serve.RunTarget(application, name, route_prefix=None, logging_config=_QUIET)
            )
        try:
            self._handles = serve.run_many(targets, wait_for_applications_running=False)
            self._wait_until_running()
            self._check_loading()
        except BaseException:
            self.close()
            raise

    def _deployment(self, device: Device) -> Any:
        return self._serve.deployment(
            Replica,
            max_ongoing_requests=1 << 16,  # Requests wait in the engine's queue, not in Ray's.
            health_check_period_s=_HEALTH_CHECK_SECONDS,
            graceful_shutdown_wait_loop_s=0.1,
            ray_actor_options={"num_cpus": device.threads if device.node else 0},
        )

    def _wait_until_running(self) -> None:
        """Loading may take any time, but finding cores may take only `START_SECONDS`."""
        deadline = time.monotonic() + START_SECONDS
        while True:
            applications = self._serve.status().applications
            ours = [applications[name] for name in self._names if name in applications]
            pending = [each for each in ours if each.status != "RUNNING"]
            if not pending:
                return
            deployments = [each for app in pending for each in app.deployments.values()]
            messages = " ".join(deployment.message for deployment in deployments)
            if any(app.status == "DEPLOY_FAILED" for app in pending):
                last_line = messages.strip().rpartition("\n")[2]
                raise ClusterError(f"a replica could not start: {last_line:.300}")
            if time.monotonic() > deadline and "to be scheduled" in messages:
                raise ClusterError(f"a replica {NO_START}")
            time.sleep(_POLL_SECONDS)

    def _check_loading(self) -> None:
        """Raise any replica's error. Log what the first one logged, as the others' is the same."""
        for number, handle in enumerate(self._handles):
            error, log_lines = handle.report.remote().result()
            if error:
                raise ModelError(f"replica {number}: {error}")
            if number == 0:
                for line in log_lines:
                    log.info("%s", line)

    def __len__(self) -> int:
        return len(self._names)

    async def is_well(self, number: int) -> bool:
        """Whether the replica answers and has its model. One that failed to load tries again."""
        response = self._handles[number].report.remote(retry=True)
        try:
            async with asyncio.timeout(_ACCEPT_SECONDS):
                error, _ = await response
        except Exception:
            response.cancel()
            return False
        return not error

    async def ask(
        self, number: int, scope: Mapping[str, Any], body: bytes
    ) -> AsyncGenerator[Message, None]:
        """Pass a request on, and yield its response's messages. Closing the iterator cancels it."""
        messages = self._handles[number].options(stream=True).answer.remote(scope, body)
        try:
            async with asyncio.timeout(_ACCEPT_SECONDS):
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

"""Starting or joining Ray, without anything that reaches beyond the cluster."""

import ipaddress
import logging
import os
import secrets
import socket
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any
from unittest import mock

from stretto.base import machine
from stretto.base.errors import ClusterError, InputError

_CONNECT_SECONDS, _JOIN_SECONDS, _ASKING_SECONDS = 3, 20, 5
_STORE_BYTES = 256 << 20  # Only a step's rows pass through Ray's object store.
START_SECONDS = 60  # for a busy node to start a process. Its cores were free when it was chosen.
NO_START = (
    f"did not start within {START_SECONDS} s: the node is overloaded, or its cores were taken"
)
_joining = threading.Lock()
_joined: list[str | None] = []  # the address that this process has asked for


@dataclass(frozen=True)
class Node:
    id: str
    name: str
    cores: int  # that are free, as is the memory
    memory: int


def _import_ray() -> Any:
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    os.environ["RAY_IGNORE_UNHANDLED_ERRORS"] = "1"  # The first of an actor's errors is reported.
    try:
        import ray
    except ImportError as error:
        raise ClusterError('Ray needs the extra: pip install "stretto[cluster]"') from error
    return ray


@contextmanager
def confined() -> Iterator[Any]:
    """Yields Ray. What starts within binds to loopback, and asks no outside address anything.

    Left alone, Ray learns its own address from a route to a public name server, and even without a
    dashboard starts that server's process, which asks the clouds' metadata addresses where it runs.
    """
    os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # on any system: stay on loopback
    os.environ.setdefault("RAY_worker_niceness", "0")  # At 15, any busy process starves a shard.
    ray = _import_ray()
    ray._private.ray_constants.ENABLE_RAY_CLUSTER = False
    with mock.patch.object(ray._private.node.Node, "start_api_server"):
        yield ray


def confine_replica() -> None:
    """Serve would open each replica's own port on every interface, even on a node on loopback."""
    ray = _import_ray()
    if ipaddress.ip_address(ray.util.get_node_ip_address()).is_loopback:
        from ray.serve._private import replica

        add_port = replica.add_port_to_grpc_server
        replica.add_port_to_grpc_server = lambda server, _: add_port(server, "127.0.0.1:0")


def _reach(address: str) -> bool:
    """Returns whether it is on loopback."""
    host, _, port = address.rpartition(":")
    if "://" in address or not (host and port.isdecimal() and int(port) < 65536):
        raise InputError(
            f"--ray-address is HOST:PORT of the head node, not {address!r:.80}", "ray_address"
        )
    try:
        with socket.create_connection((host.strip("[]"), int(port)), _CONNECT_SECONDS) as link:
            return ipaddress.ip_address(link.getpeername()[0]).is_loopback
    except OSError as error:
        raise ClusterError(
            f"no Ray answers at {address} ({error.strerror or error}); run `ray start` there"
        ) from None


def _join(ray: Any, address: str, **options: Any) -> None:
    """Ray itself would go on trying for minutes."""
    done: Future[object] = Future()

    def attempt() -> None:
        try:
            done.set_result(ray.init(address, **options))
        except Exception as error:
            done.set_exception(error)

    threading.Thread(target=attempt, daemon=True).start()
    try:
        done.result(_JOIN_SECONDS)
    except Exception as error:
        said = " ".join(str(error).split()) or "it does not answer"
        raise ClusterError(
            f"cannot join the Ray at {address}: {said:.300}; "
            "this machine must be one of its nodes, with the same Ray and Python"
        ) from error


def connect(address: str | None) -> Any:
    """Returns Ray, which stays until the process ends. One that is running already is used."""
    quiet = {"logging_level": logging.ERROR, "log_to_driver": False}
    with _joining:
        if _joined and _joined[0] != address:
            raise InputError("this process has joined another Ray already", "ray_address")
        if address is not None and not _reach(address):
            if not (ray := _import_ray()).is_initialized():
                _join(ray, address, **quiet)
        else:
            with confined() as ray:
                if address is not None and not ray.is_initialized():
                    _join(ray, address, **quiet)
                elif not ray.is_initialized():
                    os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))  # not a file
                    ray.init(
                        "local",
                        num_cpus=1,  # or it would start a spare process for each core
                        num_gpus=0,
                        object_store_memory=_STORE_BYTES,
                        include_dashboard=False,
                        _system_config={"enable_metrics_collection": False},
                        **quiet,
                    )
        _joined[:] = [address]
        return ray


def pinned_to(ray: Any, node: str) -> Any:
    return ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(node, soft=False)


def nodes(address: str) -> list[Node]:
    """Those that are alive and have cores: this machine's first, and then by address."""
    ray = connect(address)
    here = ray.get_runtime_context().get_node_id()
    alive = [each for each in ray.nodes() if each["Alive"] and each["Resources"].get("CPU")]
    alive.sort(key=lambda n: (n["NodeID"] != here, n["NodeManagerAddress"], n["NodeID"]))
    ask = ray.remote(num_cpus=0)(machine.available_memory)
    asked = [ask.options(scheduling_strategy=pinned_to(ray, n["NodeID"])).remote() for n in alive]
    ray.wait(asked, num_returns=len(asked), timeout=_ASKING_SECONDS)
    free, found = ray._private.state.available_resources_per_node(), []
    for node, answer in zip(alive, asked, strict=True):
        memory = node["Resources"].get("memory", 0)  # Ray's own figure is from the node's start.
        with suppress(ray.exceptions.RayError):
            memory = ray.get(answer, timeout=0)
        cores = free.get(node["NodeID"], {}).get("CPU", 0)
        found.append(Node(node["NodeID"], node["NodeManagerAddress"], int(cores), int(memory)))
    return found

"""Starting or joining a Ray cluster, without contacting anything outside it."""

import ipaddress
import logging
import os
import secrets
import socket
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any
from unittest import mock

from stretto.base import machine
from stretto.base.errors import ClusterError, InputError

# A busy node may take so long to start a process. Its cores were free when it was chosen.
START_SECONDS = 60
NO_START = (
    f"did not start within {START_SECONDS} s: the node is overloaded, or its cores were taken"
)

_CONNECT_SECONDS = 3  # to open a socket to the head node
_JOIN_SECONDS = 20
_MEMORY_QUERY_SECONDS = 5
_OBJECT_STORE_BYTES = 256 << 20  # Only a step's rows pass through Ray's object store.
_QUIET = {"logging_level": logging.ERROR, "log_to_driver": False}

# Ray allows a process one cluster. The list has its address, once there is one.
_joined_address: list[str | None] = []
_join_lock = threading.Lock()


@dataclass(frozen=True)
class Node:
    """A machine of the cluster, with the cores and the bytes of memory that it has free."""

    id: str
    name: str
    cores: int
    memory: int


def _import_ray() -> Any:
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    os.environ["RAY_IGNORE_UNHANDLED_ERRORS"] = "1"  # The first of an actor's errors is reported.
    try:
        import ray
    except ImportError as error:
        message = 'Ray is not installed; run pip install "stretto[cluster]"'
        raise ClusterError(message) from error
    return ray


@contextmanager
def confined() -> Iterator[Any]:
    """Yield Ray, set up so that what it starts binds to loopback and contacts no other address.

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
    """On a node that is on loopback, keep Ray Serve from opening a port on every interface."""
    ray = _import_ray()
    if ipaddress.ip_address(ray.util.get_node_ip_address()).is_loopback:
        from ray.serve._private import replica

        add_port = replica.add_port_to_grpc_server
        replica.add_port_to_grpc_server = lambda server, _: add_port(server, "127.0.0.1:0")


def _answers_on_loopback(address: str) -> bool:
    """Whether the head node is on this machine's loopback. It is an error if nothing answers."""
    host, _, port = address.rpartition(":")
    if "://" in address or not (host and port.isdecimal() and int(port) < 65536):
        raise InputError(
            f"--ray-address must be the head node's HOST:PORT, not {address!r:.80}", "ray_address"
        )
    try:
        with socket.create_connection((host.strip("[]"), int(port)), _CONNECT_SECONDS) as link:
            return ipaddress.ip_address(link.getpeername()[0]).is_loopback
    except OSError as error:
        raise ClusterError(
            f"no Ray answers at {address} ({error.strerror or error}); run `ray start` there"
        ) from None


def _join(ray: Any, address: str) -> None:
    """Join a cluster within a time limit. Ray itself would go on trying for minutes."""
    done: Future[object] = Future()

    def attempt() -> None:
        try:
            done.set_result(ray.init(address, **_QUIET))
        except Exception as error:
            done.set_exception(error)

    threading.Thread(target=attempt, daemon=True).start()
    try:
        done.result(_JOIN_SECONDS)
    except Exception as error:
        detail = " ".join(str(error).split()) or "it does not answer"
        raise ClusterError(
            f"cannot join the Ray cluster at {address}: {detail:.300}; "
            "this machine must be one of its nodes, with the same Ray and Python"
        ) from error


def _start_local(ray: Any) -> None:
    # With a token in the environment, Ray writes none to the user's home folder.
    os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))
    ray.init(
        "local",
        num_cpus=1,  # Otherwise Ray would start a spare process for each core.
        num_gpus=0,
        object_store_memory=_OBJECT_STORE_BYTES,
        include_dashboard=False,
        _system_config={"enable_metrics_collection": False},
        **_QUIET,
    )


def connect(address: str | None) -> Any:
    """Join the cluster at `address`, or start one on this machine, and return the `ray` module.

    The connection lasts until the process ends. If Ray is initialised already, it is used as it is.
    """
    with _join_lock:
        if _joined_address and _joined_address[0] != address:
            message = "this process has joined another Ray cluster already; use one --ray-address"
            raise InputError(message, "ray_address")
        is_local = address is None or _answers_on_loopback(address)
        with confined() if is_local else nullcontext(_import_ray()) as ray:
            if not ray.is_initialized():
                if address is None:
                    _start_local(ray)
                else:
                    _join(ray, address)
        _joined_address[:] = [address]
        return ray


def pinned_to(ray: Any, node_id: str) -> Any:
    """The scheduling strategy that runs a task or an actor on exactly this node."""
    return ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(node_id, soft=False)


def nodes(address: str) -> list[Node]:
    """The live nodes that have cores: this machine's first, and then in order of address."""
    ray = connect(address)
    own_id = ray.get_runtime_context().get_node_id()
    live = [node for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]
    live.sort(
        key=lambda node: (node["NodeID"] != own_id, node["NodeManagerAddress"], node["NodeID"])
    )

    # Ray's own figure for a node's memory dates from the node's start, so each node is asked.
    query = ray.remote(num_cpus=0)(machine.available_memory)
    answers = [
        query.options(scheduling_strategy=pinned_to(ray, node["NodeID"])).remote() for node in live
    ]
    ray.wait(answers, num_returns=len(answers), timeout=_MEMORY_QUERY_SECONDS)

    free_resources = ray._private.state.available_resources_per_node()
    found = []
    for node, answer in zip(live, answers, strict=True):
        try:
            memory = ray.get(answer, timeout=0)
        except ray.exceptions.RayError:
            memory = node["Resources"].get("memory", 0)
        cores = free_resources.get(node["NodeID"], {}).get("CPU", 0)
        found.append(Node(node["NodeID"], node["NodeManagerAddress"], int(cores), int(memory)))
    return found

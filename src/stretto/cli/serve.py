"""`stretto serve`: from the command line to a running HTTP server."""

import ipaddress
import json
import logging
import os
import socket
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, closing, contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Any

import click

from stretto import __version__
from stretto.base import machine
from stretto.base.errors import InputError
from stretto.base.options import Options
from stretto.base.outputs import check_not_an_input
from stretto.cli.flags import (
    cache_flags,
    chat_flags,
    engine_flags,
    flags_of,
    model_flag,
    one_model,
    sampling_flags,
)
from stretto.cli.outputs import command_inputs
from stretto.cli.sections import SectionedCommand, help_all_flag
from stretto.compat.flags.devices import hardware_gpus
from stretto.compat.flags.parser import FlagParser
from stretto.compat.flags.translate import translate
from stretto.compat.flags.translation import Translation
from stretto.config import Config
from stretto.server.settings import ServerSettings

if TYPE_CHECKING:
    from starlette.types import ASGIApp

    from stretto.chat.chat_model import ChatModel
    from stretto.store.presets import Preset

log = logging.getLogger(__name__)

# The settings that --help describes. It only names the others.
_EVERYDAY = (
    *("named", "host", "port", "alias", "api_key"),
    *("ctx_size", "threads", "n_gpu_layers", "model_draft", "temperature"),
)


class _ServeCommand(SectionedCommand):
    """Translates other servers' flags before click sees them. The result is `context.obj`."""

    def parse_args(self, context: click.Context, args: list[str]) -> list[str]:
        if context.resilient_parsing:  # A shell is asking for completions.
            return super().parse_args(context, args)
        context.obj = translate(args, FlagParser(self.get_params(context)), os.environ)
        return super().parse_args(context, context.obj.command_line())


@dataclass(frozen=True)
class _Launch:
    """What to serve, and how."""

    source: str  # the model, as `resolve` takes it
    hf_file: str | None  # the file that --hf-file expects the source to be
    name: str  # the model's name in the API
    keywords: Mapping[str, Any]  # the flags for `Config`
    server: ServerSettings
    translation: Translation  # It also collects the notices that are logged at start-up.
    preset: "Preset | None" = None  # for a replica, whose `source` is only the file


@click.command(cls=_ServeCommand, everyday=_EVERYDAY)
@click.argument("model", required=False)
@model_flag
@click.option("-hff", "--hf-file", metavar="FILE", help="Use this file of a GGUF repository.")
@click.option(
    "--launch", metavar="FILE:NAME", expose_value=False, help="Take flags from a launch profile."
)
@click.option(
    "--set",
    multiple=True,
    expose_value=False,
    metavar="NAME=VALUE",
    help="Fill in that profile's ${NAME}.",
)
@click.option("--dry-run", is_flag=True, help="Print all settings as JSON and exit.")
@flags_of(ServerSettings)
@chat_flags
@cache_flags
@sampling_flags
@engine_flags
@click.version_option(__version__, prog_name="stretto")
@help_all_flag
@click.pass_obj
def serve(
    translation: Translation,
    /,
    model: str | None,
    named: str | None,
    hf_file: str | None,
    dry_run: bool,
    **keywords: Any,
) -> None:
    """Serve MODEL over HTTP.

    The flags of llama-server and dflash_server are accepted too; docs/migrating.md lists them.
    """
    server = ServerSettings().changed({name: keywords.pop(name) for name in ServerSettings.names()})
    source = _source(one_model(model, named), hf_file)
    name = server.alias or (Path(source).resolve().name if Path(source).exists() else source)
    launch = _Launch(source, hf_file, name, keywords, server, translation)
    api_keys = server.read_api_keys()
    _check_certificate(server)
    _set_affinity(server, translation)
    if dry_run:
        _print_settings(launch, has_api_keys=bool(api_keys))
        return
    if server.log_file:
        check_not_an_input(Path(server.log_file), command_inputs(source, outputs=("log_file",)))
        logging.getLogger("stretto").addHandler(logging.FileHandler(server.log_file, "a", "utf-8"))
    # Listen first, so that a port in use is reported before the model is loaded.
    with _listen(server.host, server.port) as listener:
        _run(launch, listener, api_keys)


def _run(launch: _Launch, listener: socket.socket, api_keys: list[str]) -> None:
    """Load the model, and serve it until a signal ends the server."""
    from stretto.jit.pool import pin_workers
    from stretto.server import app
    from stretto.server.guard import Access

    server = launch.server
    address, port = listener.getsockname()[:2]
    is_loopback = ipaddress.ip_address(address).is_loopback
    if not (is_loopback or api_keys):
        log.warning("anyone who can reach %s may use this server: consider --api-key", address)
    access = Access(
        api_keys=api_keys,
        origins=server.cors_origin,
        cors=not server.no_cors,
        allowed_hosts=server.allowed_host,
        listen_host=server.host,
        is_loopback=is_loopback,
    )
    pin_workers(machine.allowed_cpus() if server.cpu_strict else ())
    scheme = "https" if server.ssl_cert_file else "http"
    host = f"[{address}]" if ":" in address else address
    with _replicated_app(launch) if server.replicas else _local_app(launch) as application:
        log.info("serving %s on %s://%s:%d", launch.name, scheme, host, port)
        app.serve(
            application, access, listener, server.timeout, server.ssl_cert_file, server.ssl_key_file
        )


@contextmanager
def _local_app(launch: _Launch) -> Iterator["ASGIApp"]:
    """The application of a model that is loaded in this process."""
    from stretto.server.app import create_app
    from stretto.server.wire import Service

    server = launch.server
    translation = launch.translation
    chat = _load(launch)
    with closing(chat.model) as model:
        loaded_file = model.file.path.name
        if launch.hf_file and loaded_file != PurePosixPath(launch.hf_file).name:
            raise InputError(
                f"{launch.source} is {loaded_file}, not {launch.hf_file}; check --hf-file, "
                "or download that file and name it with -m"
            )
        if server.cpu_strict and model.programs.remote:
            translation.ignored[translation.origin("cpu_strict")] = "Ray's actors are not pinned"
        for notice in (*translation.report(), model.plan):
            log.info("%s", notice)
        yield create_app(Service(chat, launch.name, server.pooling, server.ui))


@contextmanager
def _replicated_app(launch: _Launch) -> Iterator["ASGIApp"]:
    """The application that forwards requests to replicas on Ray, each running `_local_app`."""
    from stretto.cluster.placement import remote_devices
    from stretto.cluster.replicas import Replicas
    from stretto.server.front import Front
    from stretto.store.opening import open_text_model
    from stretto.store.resolve import resolve_with_preset

    settings = Config.from_keywords(launch.keywords).settings
    placement = settings.placement
    if any(name.startswith("ray") for name in (*placement.shards, placement.draft_device or "")):
        raise click.UsageError("a replica uses only its own node; drop ray:N or --replicas")
    if launch.server.cpu_strict:
        launch.translation.ignored[launch.translation.origin("cpu_strict")] = (
            "replicas are not pinned"
        )
    first_shard, preset = resolve_with_preset(launch.source, offline=settings.source.offline)
    file = open_text_model(first_shard)
    paths = list(dict.fromkeys([file.path, *(tensor.path for tensor in file.tensors.values())]))
    names = [f"ray:{number}" for number in range(launch.server.replicas or 0)]
    devices = remote_devices(names, placement)
    # The front checks the keys, so they are not sent to the cluster.
    sent = replace(launch, server=replace(launch.server, api_key=None), preset=preset)

    def start(path: Path, threads: int) -> AbstractContextManager["ASGIApp"]:
        keywords = {**sent.keywords, "threads": threads, "ray_address": None}
        return _local_app(replace(sent, source=str(path), keywords=keywords))

    with closing(Replicas(start, paths, devices, placement.ray_address)) as replicas:
        yield Front(replicas)


def _load(launch: _Launch) -> "ChatModel":
    """Load the model, if need be without an expert profile that only a variable has named.

    Such a variable may be left over from another model, and a profile changes only speed.
    """
    from stretto.api import load_chat_model

    origin = launch.translation.origin("moe_expert_profile")
    try:
        return load_chat_model(launch.source, launch.keywords, launch.preset)
    except InputError as error:
        if error.field != "moe_expert_profile" or origin.startswith("-"):
            raise
        launch.translation.notices.append(f"{origin} is left out: {error}")
    return load_chat_model(
        launch.source, {**launch.keywords, "moe_expert_profile": None}, launch.preset
    )


def _source(model: str, hf_file: str | None) -> str:
    """Turn a repository and --hf-file into owner/repo:QUANT."""
    if not hf_file:
        return model
    from stretto.store.gguf_names import quant_of
    from stretto.store.resolve import parse

    quant = quant_of(hf_file)
    if not quant:
        raise click.UsageError(f"--hf-file must name a model's .gguf file, not {hf_file!r:.80}")
    return f"{parse(model)[0]}:{quant}"


def _check_certificate(server: ServerSettings) -> None:
    """Report an unusable certificate now, and not after the model has been loaded."""
    if not server.ssl_cert_file:
        return
    import ssl

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        # With a password given, OpenSSL does not prompt for one on the terminal.
        context.load_cert_chain(server.ssl_cert_file, server.ssl_key_file, password="")
    except ssl.SSLError as error:
        message = "--ssl-cert-file and --ssl-key-file must be a matching, unencrypted PEM pair"
        raise InputError(message) from error


def _set_affinity(server: ServerSettings, translation: Translation) -> None:
    """Confine the process to --cpu-range. The default number of threads follows from that."""
    if not machine.CAN_PIN:
        if server.cpu_range is not None:
            translation.ignored[translation.origin("cpu_range")] = "only Linux pins threads"
        if server.cpu_strict:
            translation.ignored[translation.origin("cpu_strict")] = "only Linux pins threads"
        return
    if server.cpu_range is None:
        return
    allowed = machine.allowed_cpus()
    usable = set(server.cpu_range) & set(allowed)
    if not usable:
        flag = translation.origin("cpu_range")
        listed = ",".join(map(str, sorted(allowed)))
        raise InputError(f"{flag} names no usable CPU; use some of {listed}")
    machine.confine(usable)


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family)
    except OSError as error:
        # A name that does not resolve has a negative number.
        reason = os.strerror(error.errno) if error.errno and error.errno > 0 else "unknown host"
        raise InputError(
            f"cannot listen on {host} port {port}: {reason}; change --port or --host"
        ) from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Each connection inherits it.
    return listener


def _print_settings(launch: _Launch, *, has_api_keys: bool) -> None:
    """Print what --dry-run shows. Nothing is downloaded or loaded, and no key is printed."""
    config = Config.from_keywords(launch.keywords)
    placement = config.settings.placement
    translation = launch.translation
    translation.ignored |= config.foreign.ignored
    wants_gpu = placement.device == "auto" and placement.n_gpu_layers not in ("auto", 0)
    if wants_gpu and not hardware_gpus():
        translation.notices.append("there is no hardware GPU for -ngl, so the CPU runs the model")
    for notice in translation.report():
        log.info("%s", notice)
    resolved = {
        "model": launch.source,
        "hf_file": launch.hf_file,
        **asdict(launch.server),
        **config.settings.by_name(),
        **asdict(config.chat),
        **asdict(Options().changed(config.sampling)),
        "alias": launch.name,
        "api_key": has_api_keys,
        "threads": placement.workers,
        "without_effect": translation.ignored,
    }
    click.echo(json.dumps(resolved, indent=2, default=_as_json))


def _as_json(value: Any) -> Any:
    """For the values that JSON lacks: paths, and the mapping of logit biases."""
    return dict(value) if isinstance(value, Mapping) else str(value)

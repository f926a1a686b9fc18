"""`stretto serve`: from the command line to a running HTTP server."""

import ipaddress
import json
import logging
import os
import socket
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, closing, contextmanager
from dataclasses import asdict, replace
from pathlib import Path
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
    sampling_flags,
)
from stretto.cli.launch import Launch, is_folder_of_models, read_model_presets, source_of
from stretto.cli.outputs import command_inputs
from stretto.cli.sections import SectionedCommand, help_all_flag
from stretto.cli.starting import collector_paused
from stretto.compat.flags.devices import hardware_gpus
from stretto.compat.flags.parser import FlagParser
from stretto.compat.flags.translate import translate
from stretto.compat.flags.translation import Translation
from stretto.config import Config
from stretto.server.settings import ServerSettings

if TYPE_CHECKING:
    from starlette.types import ASGIApp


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


@click.command(cls=_ServeCommand, everyday=_EVERYDAY)
@click.argument("models", nargs=-1, metavar="[MODEL]...")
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
    models: tuple[str, ...],
    named: str | None,
    hf_file: str | None,
    dry_run: bool,
    **keywords: Any,
) -> None:
    """Serve MODEL over HTTP, or several models, or all that `stretto list` shows.
    Other servers' flags are accepted too; docs/migrating.md lists them.
    """
    server = ServerSettings().changed({name: keywords.pop(name) for name in ServerSettings.names()})
    if models and named is not None:
        raise click.UsageError("name one model with -m, or any number of them as arguments")
    if len(models) == 1 and not server.models_dir and is_folder_of_models(models[0]):
        server = replace(server, models_dir=models[0])
        models = ()
    sources = [source_of(each, hf_file) for each in (models if named is None else [named])]
    context = click.get_current_context()
    presets = read_model_presets(server.models_preset, context) if server.models_preset else {}
    launch = Launch(sources, hf_file, keywords, server, translation, presets)
    for flag, value in (
        ("--alias", server.alias),
        ("--hf-file", hf_file),
        ("--replicas", server.replicas),
    ):
        if value and not launch.is_single:
            raise click.UsageError(f"{flag} needs exactly one MODEL")
    Config.from_keywords(keywords)  # A wrong flag is reported now, and not by the first request.
    api_keys = server.read_api_keys()
    _check_certificate(server)
    _set_affinity(server, translation)
    if dry_run:
        _print_settings(launch, has_api_keys=bool(api_keys))
        return
    if server.log_file:
        check_not_an_input(Path(server.log_file), command_inputs(*sources, outputs=("log_file",)))
        logging.getLogger("stretto").addHandler(logging.FileHandler(server.log_file, "a", "utf-8"))
    # Listen first, so that a port in use is reported before the model is loaded.
    with _listen(server.host, server.port) as listener:
        _run(launch, listener, api_keys)


def _run(launch: Launch, listener: socket.socket, api_keys: list[str]) -> None:
    """Serve the models until a signal ends the server."""
    with collector_paused():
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
        served = launch.name if launch.is_single else "the models"
        log.info("serving %s on %s://%s:%d", served, scheme, host, port)
        app.serve(
            application, access, listener, server.timeout, server.ssl_cert_file, server.ssl_key_file
        )


@contextmanager
def _local_app(launch: Launch) -> Iterator["ASGIApp"]:
    """The application of models that are loaded in this process."""
    from stretto.cli.served_models import served_models
    from stretto.cli.tune import cpu_target_in, tuning_when_idle
    from stretto.server.app import create_app

    cpu_target = cpu_target_in(launch.keywords)
    with served_models(launch) as models, tuning_when_idle(cpu_target, lambda: models.is_busy):
        yield create_app(models, has_pages=launch.server.ui)


@contextmanager
def _replicated_app(launch: Launch) -> Iterator["ASGIApp"]:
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
    first_shard, preset = resolve_with_preset(launch.sources[0], offline=settings.source.offline)
    file = open_text_model(first_shard)
    paths = list(dict.fromkeys([file.path, *(tensor.path for tensor in file.tensors.values())]))
    names = [f"ray:{number}" for number in range(launch.server.replicas or 0)]
    devices = remote_devices(names, placement)
    # The front checks the keys, so they are not sent to the cluster.
    sent = replace(
        launch, server=replace(launch.server, api_key=None, alias=launch.name), preset=preset
    )

    def start(path: Path, threads: int) -> AbstractContextManager["ASGIApp"]:
        keywords = {**sent.keywords, "threads": threads, "ray_address": None}
        return _local_app(replace(sent, sources=[str(path)], keywords=keywords))

    with closing(Replicas(start, paths, devices, placement.ray_address)) as replicas:
        yield Front(replicas)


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


def _print_settings(launch: Launch, *, has_api_keys: bool) -> None:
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
        "model": launch.sources[0] if launch.is_single else None,
        "models": launch.sources,
        "hf_file": launch.hf_file,
        **asdict(launch.server),
        **config.settings.by_name(),
        **asdict(config.chat),
        **asdict(Options().changed(config.sampling)),
        "alias": launch.name if launch.is_single else None,
        "api_key": has_api_keys,
        "threads": placement.workers,
        "without_effect": translation.ignored,
    }
    click.echo(json.dumps(resolved, indent=2, default=_as_json))


def _as_json(value: Any) -> Any:
    """For the values that JSON lacks: paths, and the mapping of logit biases."""
    return dict(value) if isinstance(value, Mapping) else str(value)

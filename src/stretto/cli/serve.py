"""`stretto serve`: the HTTP server."""

import ipaddress
import json
import logging
import os
import socket
from collections.abc import Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from dataclasses import asdict
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Any

import click

from stretto import __version__
from stretto.base import machine
from stretto.base.errors import InputError
from stretto.base.files import read_text
from stretto.base.options import Options
from stretto.base.outputs import check_not_an_input
from stretto.cli import serve_flags
from stretto.cli.flags import (
    cache_flags,
    chat_flags,
    engine_flags,
    model_flag,
    one_model,
    sampling_flags,
)
from stretto.cli.migration.devices import hardware_gpus
from stretto.cli.migration.translate import Translation, translate
from stretto.cli.migration.words import Grammar
from stretto.cli.outputs import command_inputs
from stretto.cli.sections import help_all_flag, write_sections
from stretto.config import Config

if TYPE_CHECKING:
    from starlette.types import ASGIApp

    from stretto.runtime.model import Model
    from stretto.server.wire import Service

log = logging.getLogger(__name__)


class _DropIn(click.Command):
    """Also takes other servers' flags. The context's object is their translation."""

    def parse_args(self, context: click.Context, args: list[str]) -> list[str]:
        if context.resilient_parsing:  # for a shell's completion
            return super().parse_args(context, args)
        context.obj = translate(args, Grammar(self.get_params(context)), os.environ)
        return super().parse_args(context, context.obj.arguments)

    def format_options(self, context: click.Context, formatter: click.HelpFormatter) -> None:
        write_sections(context, formatter, serve_flags.EVERYDAY, serve_flags.SECTIONS)


@click.command(cls=_DropIn)
@click.argument("model", required=False)
@model_flag
@serve_flags.launch_flags
@serve_flags.server_flags
@chat_flags
@serve_flags.affinity_flags
@serve_flags.default_flags
@cache_flags
@sampling_flags
@engine_flags
@click.version_option(__version__, prog_name="stretto")
@help_all_flag
@click.pass_obj
def serve(line: Translation, /, model: str | None, named: str | None, **keywords: Any) -> None:
    """Serve MODEL over HTTP.

    The flags of llama-server and dflash_server are accepted too; docs/migrating.md lists them.
    """
    own = {name: keywords.pop(name) for name in serve_flags.OWN if name in keywords}
    source = _source(one_model(model, named), own["hf_file"])
    keys = _keys(own.pop("api_key"), own["api_key_file"])
    if own["no_cors"] and own["cors_origin"]:
        raise click.UsageError("--no-cors excludes --cors-origin; drop one of them")
    own["alias"] = own["alias"] or (
        Path(source).resolve().name if Path(source).exists() else source
    )
    _check_certificate(own["ssl_cert_file"], own["ssl_key_file"])
    _set_affinity(own["cpu_range"], own["cpu_strict"], line)
    if own.pop("dry_run"):
        _print_settings({"model": source, "api_key": bool(keys), **own}, keywords, line)
        return
    if own["log_file"]:
        check_not_an_input(Path(own["log_file"]), command_inputs(source, outputs=("log_file",)))
        logging.getLogger("stretto").addHandler(logging.FileHandler(own["log_file"], "a", "utf-8"))
    with _listen(
        own["host"], own["port"]
    ) as listener:  # first, so that a taken port costs no loading
        from stretto.jit.pool import pin_workers
        from stretto.server import app
        from stretto.server.guard import Access

        address, port = listener.getsockname()[:2]
        is_local = ipaddress.ip_address(address).is_loopback
        if not (is_local or keys):
            log.warning("anyone who can reach %s may use this server: consider --api-key", address)
        origins = [each for given in own["cors_origin"] for each in given.split(",")]
        access = Access(
            keys,
            origins,
            not own["no_cors"],
            own["allowed_host"],
            own["host"],
            is_local,
        )
        pin_workers(machine.allowed_cpus() if own["cpu_strict"] else ())
        with (_replicated if own["replicas"] else _local)(
            source, own, keywords, line
        ) as application:
            log.info(
                "serving %s on %s://%s:%d",
                own["alias"],
                "https" if own["ssl_cert_file"] else "http",
                f"[{address}]" if ":" in address else address,
                port,
            )
            app.serve(
                application,
                access,
                listener,
                own["timeout"],
                own["ssl_cert_file"],
                own["ssl_key_file"],
            )


@contextmanager
def _local(
    source: str, own: dict[str, Any], keywords: dict[str, Any], line: Translation
) -> Iterator["ASGIApp"]:
    from stretto.server.app import create_app

    with closing(_load(source, keywords, line)) as loaded:
        if own["hf_file"] and loaded.file.path.name != PurePosixPath(own["hf_file"]).name:
            raise InputError(
                f"{source} is {loaded.file.path.name}, not {own['hf_file']}; check --hf-file, "
                "or download that file and name it with -m"
            )
        service = _service(loaded, own, keywords)
        if own["cpu_strict"] and loaded.programs.remote:
            line.idle[line.origin("cpu_strict")] = "actors are not pinned"
        for notice in (*line.report(), loaded.plan):
            log.info("%s", notice)
        yield create_app(service)


@contextmanager
def _replicated(
    source: str, own: dict[str, Any], keywords: dict[str, Any], line: Translation
) -> Iterator["ASGIApp"]:
    from stretto.cluster.placement import remote_devices
    from stretto.cluster.replicas import Replicas
    from stretto.formats.model_file import open_model
    from stretto.server.front import Front
    from stretto.store.resolve import resolve

    settings = Config.from_keywords(keywords).settings
    if any(
        name.startswith("ray")
        for name in (*settings.placement.shards, settings.placement.draft_device or "")
    ):
        raise click.UsageError("a replica's devices are its own node's; drop ray:N or --replicas")
    if own["cpu_strict"]:
        line.idle[line.origin("cpu_strict")] = "replicas are not pinned"
    file = open_model(resolve(source, offline=settings.source.offline))
    paths = list(dict.fromkeys([file.path, *(tensor.path for tensor in file.tensors.values())]))
    devices = remote_devices(
        [f"ray:{number}" for number in range(own["replicas"])], settings.placement
    )

    def start(path: Path, threads: int) -> AbstractContextManager["ASGIApp"]:
        return _local(str(path), own, keywords | {"threads": threads, "ray_address": None}, line)

    with closing(Replicas(start, paths, devices, settings.placement.ray_address)) as replicas:
        yield Front(replicas)


def _source(model: str, file: str | None) -> str:
    if not file:
        return model
    from stretto.store.gguf_names import quant_of
    from stretto.store.resolve import parse

    if not (quant := quant_of(file)):
        raise click.UsageError(f"--hf-file must name a model's .gguf file, not {file!r:.80}")
    return f"{parse(model)[0]}:{quant}"


def _keys(listed: str | None, file: Path | None) -> list[str]:
    keys = [each.strip() for each in (listed or "").split(",") if each.strip()]
    if listed is not None and not keys:
        raise click.UsageError("--api-key must not be empty")
    lines = map(str.strip, read_text(file).splitlines()) if file else ()
    stored = [each for each in lines if each and not each.startswith("#")]
    if file and not stored:
        raise click.UsageError(f"--api-key-file {file} holds no key; write one a line")
    return keys + stored


def _check_certificate(certificate: Path | None, key: Path | None) -> None:
    if key and not certificate:
        raise click.UsageError("--ssl-key-file needs --ssl-cert-file")
    if certificate:
        import ssl

        try:
            ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(certificate, key, password="")
        except ssl.SSLError as error:
            message = "--ssl-cert-file and --ssl-key-file must be a matching, unencrypted PEM pair"
            raise InputError(message) from error


def _set_affinity(cpus: list[int] | None, is_strict: bool, line: Translation) -> None:
    if not machine.CAN_PIN:
        names = ["cpu_range"] * (cpus is not None) + ["cpu_strict"] * is_strict
        line.idle |= dict.fromkeys(map(line.origin, names), "only Linux pins threads")
        return
    if cpus is not None:
        if not (usable := set(cpus) & set(allowed := machine.allowed_cpus())):
            listed = ",".join(map(str, sorted(allowed)))
            raise InputError(
                f"{line.origin('cpu_range')} names no usable CPU; use some of {listed}"
            )
        machine.confine(usable)


def _load(source: str, keywords: dict[str, Any], line: Translation) -> "Model":
    """An expert profile changes only speed, so one that a mere variable names may be left out."""
    from stretto.api import load_model

    try:
        return load_model(source, keywords)
    except InputError as error:
        if error.field != "moe_expert_profile" or line.origin(error.field).startswith("-"):
            raise
        line.notices.append(f"{line.origin(error.field)} is left out: {error}")
    return load_model(source, keywords | {"moe_expert_profile": None})


def _service(model: "Model", own: dict[str, Any], keywords: dict[str, Any]) -> "Service":
    from stretto.chat.chat_model import ChatModel
    from stretto.server.wire import Service

    config = Config.from_keywords(keywords)
    return Service(
        ChatModel(model, config.chat, config.sampling), own["alias"], own["pooling"], own["ui"]
    )


def _listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family)
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno and error.errno > 0 else "unknown host"
        raise InputError(
            f"cannot listen on {host} port {port}: {reason}; change --port or --host"
        ) from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # inherited by each connection
    return listener


def _print_settings(server: dict[str, Any], keywords: dict[str, Any], line: Translation) -> None:
    """Nothing is downloaded or loaded."""

    config = Config.from_keywords(keywords)
    settings = config.settings
    line.idle |= config.foreign.ignored
    resolved = (
        server
        | settings.by_name()
        | asdict(config.chat)
        | asdict(Options().changed(config.sampling))
    )
    resolved |= {"threads": settings.placement.workers, "without_effect": line.idle}
    if (
        settings.placement.n_gpu_layers not in ("auto", 0)
        and settings.placement.device == "auto"
        and not hardware_gpus()
    ):
        line.notices.append("there is no hardware GPU for -ngl, so the CPU runs the model")
    for notice in line.report():
        log.info("%s", notice)
    click.echo(json.dumps(resolved, indent=2, default=str))

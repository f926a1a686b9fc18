"""`stretto serve`: the HTTP server."""

import json
import logging
import os
import socket
from contextlib import closing
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from stretto.base.errors import InputError
from stretto.cli.flags import engine_flags, model_flag, one_model, sampling_flags

log = logging.getLogger(__name__)


@click.command()
@click.argument("model", required=False)
@model_flag
@click.option("--host", default="127.0.0.1", show_default=True, help="The address to listen on.")
@click.option("--port", default=8080, show_default=True, type=click.IntRange(0, 65535), metavar="N")
@click.option("-a", "--alias", metavar="NAME", help="The model's name in the API.")
@click.option("--dry-run", is_flag=True, help="Print the resolved settings as JSON and exit.")
@sampling_flags
@engine_flags
def serve(
    model: str | None,
    named: str | None,
    host: str,
    port: int,
    alias: str | None,
    dry_run: bool,
    **keywords: Any,
) -> None:
    """Serve MODEL over HTTP."""
    source = one_model(model, named)
    name = alias or (Path(source).resolve().name if Path(source).exists() else source)
    if dry_run:
        _print_settings({"model": source, "alias": name, "host": host, "port": port}, keywords)
        return
    with _listen(host, port) as listener:  # first, so that a taken port costs no loading
        from stretto.api import load_model
        from stretto.server import app
        from stretto.server.wire import Service

        with closing(load_model(source, keywords)) as loaded:
            shown = f"[{host}]" if ":" in host else host
            log.info("serving %s on http://%s:%d", name, shown, listener.getsockname()[1])
            app.serve(Service(loaded, name), listener)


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


def _print_settings(server: dict[str, Any], keywords: dict[str, Any]) -> None:
    """Nothing is downloaded or loaded."""
    from stretto.api import split_keywords
    from stretto.base.settings import Options

    settings, defaults = split_keywords(keywords)
    resolved = server | asdict(settings) | asdict(Options().changed(defaults))
    resolved["threads"] = settings.workers
    click.echo(json.dumps(resolved, indent=2))

"""`stretto serve`: the HTTP server."""

import ipaddress
import json
import logging
import os
import socket
from contextlib import closing
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from stretto.base.errors import InputError
from stretto.base.settings import Options
from stretto.cli.flags import (
    EXISTING_FILE,
    cache_flags,
    engine_flags,
    flag_group,
    model_flag,
    one_model,
    sampling_flags,
)

if TYPE_CHECKING:
    from stretto.engine.model import Model
    from stretto.server.wire import Service

log = logging.getLogger(__name__)

_BUDGETS = {
    "think_max_tokens": "Most tokens of reasoning, also where a request does not ask for it.",
    "default_max_tokens": "Tokens in an answer, if the request is silent. Wins over -n.",
    "hard_limit_reply_budget": "Tokens kept for the answer after reasoning; 0 never cuts it short.",
    **{
        f"reasoning_effort_{tier}": "Tokens of reasoning at this effort."
        for tier in ("low", "medium", "high", "x_high", "max")
    },
}
_budget_flags = flag_group(
    *(
        click.option(f"--{name.replace('_', '-')}", type=click.IntRange(0), metavar="N", help=help)
        for name, help in _BUDGETS.items()
    )
)


@click.command()
@click.argument("model", required=False)
@model_flag
@click.option("--host", default="127.0.0.1", show_default=True, help="The address to listen on.")
@click.option("--port", default=8080, show_default=True, type=click.IntRange(0, 65535), metavar="N")
@click.option("-a", "--alias", metavar="NAME", help="The model's name in the API.")
@click.option(
    "--api-key", envvar="STRETTO_API_KEY", metavar="KEY", help="Require a key; a comma list."
)
@click.option(
    "--cors-origin", multiple=True, metavar="URL", help="Allow pages from it, or * for all."
)
@click.option("--no-cors", is_flag=True, help="Allow no other page, not even a local one.")
@click.option(
    "--allowed-host", multiple=True, metavar="NAME", help="A name that a proxy serves it under."
)
@click.option(
    "--pooling", type=click.Choice(["mean", "last", "cls"]), default="mean", help="For embeddings."
)
@click.option(
    "--model-card", type=EXISTING_FILE, help="JSON with the model's budgets and sampling."
)
@click.option("--dry-run", is_flag=True, help="Print the resolved settings as JSON and exit.")
@_budget_flags
@cache_flags
@sampling_flags
@engine_flags
def serve(model: str | None, named: str | None, dry_run: bool, **keywords: Any) -> None:
    """Serve MODEL over HTTP."""
    names = (
        "host",
        "port",
        "alias",
        "cors_origin",
        "no_cors",
        "allowed_host",
        "pooling",
        "model_card",
        *_BUDGETS,
    )
    own, source = {name: keywords.pop(name) for name in names}, one_model(model, named)
    key = keywords.pop("api_key")
    keys = [each.strip() for each in (key or "").split(",") if each.strip()]
    if (key is not None and not keys) or (own["no_cors"] and own["cors_origin"]):
        raise click.UsageError("--api-key must not be empty, and --no-cors excludes --cors-origin")
    own["alias"] = own["alias"] or (
        Path(source).resolve().name if Path(source).exists() else source
    )
    if own["default_max_tokens"] is not None:
        keywords["max_tokens"] = own["default_max_tokens"]
    if dry_run:
        _print_settings({"model": source, "api_key": bool(keys), **own}, keywords)
        return
    with _listen(
        own["host"], own["port"]
    ) as listener:  # first, so that a taken port costs no loading
        from stretto.api import load_model
        from stretto.server import app
        from stretto.server.guard import Access

        address, port = listener.getsockname()[:2]
        is_local = ipaddress.ip_address(address).is_loopback
        if not (is_local or keys):
            log.warning("anyone who can reach %s may use this server: consider --api-key", address)
        hosts = [name.lower() for name in (own["host"], *own["allowed_host"])]
        origins = [each for given in own["cors_origin"] for each in given.split(",")]
        access = Access(
            keys, origins, not own["no_cors"], hosts if is_local or own["allowed_host"] else None
        )
        with closing(load_model(source, keywords)) as loaded:
            service = _service(loaded, own, keywords)
            log.info("%s", loaded.plan)
            log.info(
                "serving %s on http://%s:%d",
                service.name,
                f"[{address}]" if ":" in address else address,
                port,
            )
            app.serve(app.create_app(service), access, listener)


def _service(model: "Model", own: dict[str, Any], keywords: dict[str, Any]) -> "Service":
    from stretto import models
    from stretto.engine.thinking import Budgets, card_options, read_card
    from stretto.server.wire import Service
    from stretto.text.reply import Markers

    card, usual = read_card(model.file.metadata, own["model_card"]), model.chat.markers
    model.defaults = model.defaults.changed(
        {k: v for k, v in card_options(card).items() if keywords[k] is None}
    )
    budgets = Budgets.choose(
        models.architecture(model.file), card, own | {"max_tokens": keywords["max_tokens"]}
    )
    closing_marker = card.text("thinking_marker", "") or usual.closing
    markers = (
        usual
        if closing_marker == usual.closing
        else Markers(closing_marker.replace("/", "", 1), closing_marker)
    )
    terminator = card.text("thinking_terminator_hint", "")
    terminator += "" if markers.closing in terminator else markers.closing
    return Service(model, own["alias"], budgets, markers, terminator, own["pooling"])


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

    settings, defaults = split_keywords(keywords)
    resolved = server | asdict(settings) | asdict(Options().changed(defaults))
    click.echo(json.dumps(resolved | {"threads": settings.workers}, indent=2, default=str))

"""`stretto ps`: what a running server has loaded."""

from datetime import UTC, datetime
from typing import Any

import click

from stretto.base.errors import StrettoError
from stretto.base.files import human_size

_TIMEOUT_SECONDS = 10
_FOR_EVER_SECONDS = 10 * 365 * 24 * 3600  # A later expiry means that there is none.


@click.command()
@click.option("--host", default="127.0.0.1", show_default=True, help="The server's address.")
@click.option(
    "--port", default=8080, show_default=True, type=click.IntRange(1, 65535), help="Its port."
)
@click.option("--api-key", envvar="STRETTO_API_KEY", metavar="KEY", help="Its key, if it has one.")
def ps(host: str, port: int, api_key: str | None) -> None:
    """Show the models that a running server has in memory."""
    rows = [("NAME", "MEMORY", "ON GPU", "CONTEXT", "UNLOADS")]
    for model in _loaded_models(host, port, api_key):
        name = model["name"] if model["name"].isprintable() else ascii(model["name"])
        sizes = (human_size(model["size"]), human_size(model["size_vram"]))
        rows.append((name, *sizes, str(model["context_length"]), _expiry(model["expires_at"])))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        click.echo("  ".join(map(str.ljust, row, widths)).rstrip())


def _loaded_models(host: str, port: int, api_key: str | None) -> list[dict[str, Any]]:
    import httpx2

    address = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
    headers = {"x-api-key": api_key.split(",")[0].strip()} if api_key else {}
    try:
        response = httpx2.get(
            f"http://{address}/api/ps", headers=headers, timeout=_TIMEOUT_SECONDS, trust_env=False
        )
        if response.status_code == httpx2.codes.UNAUTHORIZED:
            raise StrettoError(f"the server at {address} needs its key; give it with --api-key")
        return list(response.raise_for_status().json()["models"])
    except (httpx2.HTTPError, httpx2.InvalidURL, ValueError, LookupError, TypeError):
        message = f"no Stretto server answers at {address}; start one, or check --host and --port"
        raise StrettoError(message) from None


def _expiry(timestamp: str) -> str:
    seconds = (datetime.fromisoformat(timestamp) - datetime.now(UTC)).total_seconds()
    if seconds > _FOR_EVER_SECONDS:
        return "when room is needed"
    return f"in {seconds / 60:.0f} min" if seconds >= 120 else f"in {max(seconds, 0):.0f} s"

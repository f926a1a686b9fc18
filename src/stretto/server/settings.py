"""The settings of the HTTP server and its process, as opposed to those of the model it serves."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from stretto.base.declarations import (
    INT32_MAX,
    Choice,
    ExistingFile,
    FilePath,
    Group,
    Integer,
    Number,
    Parsed,
    Switch,
    Text,
    setting,
    wrong_value,
)
from stretto.base.errors import InputError
from stretto.base.files import read_text

_LAST_CPU = 1023  # where a range without an end, such as 8-, stops
_CPU_RANGE = re.compile(r"(?P<first>[0-9]{0,4})-(?P<last>[0-9]{0,4})|(?P<only>[0-9]{1,4})")


def _cpu_list(name: str, value: Any) -> tuple[int, ...]:
    if isinstance(value, tuple):
        return value
    cpus: set[int] = set()
    for part in str(value).split(","):
        match = _CPU_RANGE.fullmatch(part.strip())
        if not match:
            raise wrong_value(name, "CPUs and ranges of them, as in 0-7,16", value)
        first = int(match["only"] or match["first"] or 0)
        last = int(match["only"] or match["last"] or _LAST_CPU)
        cpus.update(range(first, last + 1))
    return tuple(sorted(cpus))


def _repeatable(metavar: str) -> Parsed:
    """The type of a flag that may be repeated, and whose values may be comma lists."""

    def parse(name: str, values: Sequence[str]) -> tuple[str, ...]:
        return tuple(item for value in values for item in value.split(","))

    return Parsed(parse, metavar, "Sequence[str]", from_flags=tuple)


@dataclass(frozen=True)
class ServerSettings(Group):
    """Where the server listens, whom it admits, and what it serves besides the API."""

    host: str = setting("127.0.0.1", Text("ADDRESS"), "--host", "Listen on ADDRESS.")
    port: int = setting(8080, Integer(0, 65535), "--port", "The port to listen on.")
    alias: str | None = setting(None, Text("NAME"), "-a --alias", "The model's name in the API.")
    models_dir: str | None = setting(
        None, Text("DIR"), "--models-dir", "Serve every model in this folder."
    )
    models_preset: Path | None = setting(
        None,
        ExistingFile(),
        "--models-preset",
        "An INI file with a section of flags for each model.",
    )
    models_max: int = setting(
        0,
        Integer(0),
        "--models-max",
        "Keep at most N models loaded. With 0, only memory limits it.",
    )
    memory_budget: int = setting(
        0,
        Integer(0),
        "--memory-budget",
        "MiB of RAM for all models together. With 0, it is the memory that is free.",
    )
    keep_alive: float | None = setting(
        None,
        Number(-1, INT32_MAX),
        "--keep-alive --sleep-idle-seconds",
        "Unload a model after this many idle seconds. By default it stays until room is needed.",
    )
    api_key: str | None = setting(
        None,
        Text("KEY"),
        "--api-key",
        "Require this API key, or one of a comma list.",
        variable="STRETTO_API_KEY",
    )
    api_key_file: Path | None = setting(
        None,
        ExistingFile(),
        "--api-key-file",
        "Accept the keys in this file too, one on each line.",
    )
    ssl_cert_file: Path | None = setting(
        None, ExistingFile(), "--ssl-cert-file", "Serve HTTPS with this PEM certificate."
    )
    ssl_key_file: Path | None = setting(
        None,
        ExistingFile(),
        "--ssl-key-file",
        "The certificate's private key, unless the certificate's file holds it.",
    )
    cors_origin: Sequence[str] = setting(
        (),
        _repeatable("URL"),
        "--cors-origin",
        "Let web pages from this origin call the server; * allows all. The flag may be repeated.",
    )
    no_cors: bool = setting(
        False, Switch(), "--no-cors", "Let no other web page call the server, not even a local one."
    )
    allowed_host: Sequence[str] = setting(
        (),
        _repeatable("NAME"),
        "--allowed-host",
        "Accept this name in the Host header, as a proxy may send it. The flag may be repeated.",
    )
    timeout: float = setting(
        600,
        Number(-1, INT32_MAX),
        "-to --timeout",
        "Drop a client that sends or reads nothing for this many seconds. With 0, none is dropped.",
    )
    ui: bool = setting(
        True, Switch(), "--ui/--no-ui", "Serve the chat and status pages. It is on by default."
    )
    pooling: str | None = setting(
        None,
        Choice("mean", "last", "cls"),
        "--pooling",
        "Pool embeddings this way, in place of the file's own. It lets a chat model embed.",
    )
    log_file: str | None = setting(
        None, FilePath(), "--log-file", "Append the log to this file as well."
    )
    replicas: int | None = setting(
        None, Integer(1, 64), "--replicas", "Run N copies of the model on Ray, behind one address."
    )
    cpu_range: Sequence[int] | None = setting(
        None, Parsed(_cpu_list, "LO-HI"), "-Cr --cpu-range", "Run only on these CPUs, as in 0-7,16."
    )
    cpu_strict: bool = setting(
        False,
        Parsed(Switch().check, "0|1", "bool", bool),
        "--cpu-strict",
        "Pin each worker thread to one CPU.",
    )

    def check(self) -> None:
        if self.no_cors and self.cors_origin:
            raise InputError("--no-cors excludes --cors-origin; drop one of them", "no_cors")
        if self.ssl_key_file and not self.ssl_cert_file:
            raise InputError("--ssl-key-file needs --ssl-cert-file", "ssl_key_file")

    def read_api_keys(self) -> list[str]:
        """The keys of --api-key and --api-key-file. A flag that gives none is a mistake."""
        keys = [key.strip() for key in (self.api_key or "").split(",") if key.strip()]
        if self.api_key is not None and not keys:
            raise InputError("--api-key must not be empty", "api_key")
        if not self.api_key_file:
            return keys
        lines = [line.strip() for line in read_text(self.api_key_file).splitlines()]
        stored = [line for line in lines if line and not line.startswith("#")]
        if not stored:
            message = f"--api-key-file {self.api_key_file} holds no key; write one on each line"
            raise InputError(message, "api_key_file")
        return keys + stored

"""The models that Ollama has downloaded. Its folders are only ever read.

`manifests/HOST/NAMESPACE/MODEL/TAG` is a JSON list of layers. Each layer is the file
`blobs/sha256-DIGEST`: the GGUF file, a system prompt, parameters, and so on.
"""

import json
import os
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from stretto.base.errors import ModelError
from stretto.base.nesting import is_too_deep
from stretto.formats.metadata import Metadata

_HOST = "registry.ollama.ai"
_NAMESPACE = "library"
_TAG = "latest"
_SAME_HOSTS = {"ollama.com": _HOST, "huggingface.co": "hf.co"}
_NAME = re.compile(
    r"(?:(?:(?P<host>\w[\w.:-]*)/)?(?P<namespace>\w[\w-]*)/)?"
    r"(?P<model>\w[\w.-]*)(?::(?P<tag>\w[\w.-]*))?",
    re.ASCII,
)
# A digest becomes a file's name, so nothing else may pass for one.
_DIGEST = re.compile(r"sha256[:-]([0-9a-fA-F]{64})")
_MEDIA_TYPE = "application/vnd.ollama.image."
# Those of Linux's service: from Ollama's installer, and from the distributions' packages.
_SERVICE_FOLDERS = (
    "/usr/share/ollama/.ollama/models",
    "/var/lib/ollama/.ollama/models",
    "/var/lib/ollama",
)
_MAX_TEXT_BYTES = 16 << 20  # of a manifest, or of a layer that is not a model


@dataclass(frozen=True)
class Manifest:
    """A manifest whose layers are all there."""

    name: str
    model: Path
    layers: list[tuple[str, Path]]  # each with its kind, such as "model" or "system"
    config: Path | None

    @property
    def adapters(self) -> list[Path]:
        return [path for kind, path in self.layers if kind == "adapter"]

    def text(self, kind: str) -> str:
        """The text of the layer of this kind, which is empty if there is none."""
        path = dict(self.layers).get(kind)
        return _read(self.name, path) if path else ""

    def json(self, kind: str) -> Any:
        """The parsed layer of this kind, or the parsed config. It is None if there is none."""
        path = self.config if kind == "config" else dict(self.layers).get(kind)
        return _read_json(self.name, path) if path else None


@dataclass(frozen=True)
class OllamaModel:
    """A name that has a manifest in a store."""

    store: Path
    host: str
    namespace: str
    model: str
    tag: str

    @property
    def full_name(self) -> str:
        return f"{self.host}/{self.namespace}/{self.model}:{self.tag}"

    @property
    def name(self) -> str:
        """The name as `ollama list` shows it."""
        if self.host != _HOST:
            return self.full_name
        return self.full_name.removeprefix(f"{_HOST}/").removeprefix(f"{_NAMESPACE}/")

    @property
    def key(self) -> tuple[str, ...]:
        return _key(self.host, self.namespace, self.model, self.tag)

    @property
    def manifest_path(self) -> Path:
        return self.store / "manifests" / self.host / self.namespace / self.model / self.tag

    def files(self) -> list[Path]:
        """The manifest and its blobs."""
        manifest = self.read()
        return [self.manifest_path, *(path for _, path in manifest.layers)]

    def read(self) -> Manifest:
        """Read the manifest, and refuse it unless it has one GGUF model and all of its blobs."""
        document = _read_json(self.name, self.manifest_path)
        if not isinstance(document, dict):
            raise _broken(self.name, "its manifest is not a JSON object")
        manifest = Metadata(f"Ollama's manifest of {self.name}", document)
        layers = [
            (layer.text("mediaType").removeprefix(_MEDIA_TYPE), self._blob(layer))
            for layer in manifest.mappings("layers")
        ]
        models = [path for kind, path in layers if kind == "model"]
        if len(models) != 1:
            raise ModelError(
                f"Ollama's {self.name} is not one GGUF file: it may run in the cloud, "
                "or be stored as safetensors"
            )
        config = manifest.mapping("config")
        config_blob = self._blob(config) if config.get("digest") else None
        # Only a layer that is used must be there. The config only hints at the chat template.
        for kind, path in layers:
            if kind not in ("license", "projector", "draft") and not os.path.isfile(path):  # noqa: PTH113
                raise _broken(self.name, f"its blob {path} is missing")
        has_config = config_blob is not None and os.path.isfile(config_blob)  # noqa: PTH113
        return Manifest(self.name, models[0], layers, config_blob if has_config else None)

    def _blob(self, layer: Metadata) -> Path:
        digest = layer.text("digest")
        match = _DIGEST.fullmatch(digest)
        if not match:
            raise _broken(self.name, f"its manifest has the invalid digest {digest!r:.80}")
        return self.store / "blobs" / f"sha256-{match[1]}"


def stores() -> list[Path]:
    """The folder that OLLAMA_MODELS names, or else the user's and the system service's."""
    if chosen := os.environ.get("OLLAMA_MODELS", "").strip().strip("\"'"):
        return [Path(chosen).expanduser().absolute()]
    services = _SERVICE_FOLDERS if sys.platform == "linux" else ()
    return [Path("~/.ollama/models").expanduser(), *map(Path, services)]


def models() -> list[OllamaModel]:
    """Every name that has a manifest. Of two with one name, that of the earlier store counts."""
    found: dict[tuple[str, ...], OllamaModel] = {}
    for store in stores():
        for model in _models_in(store):
            found.setdefault(model.key, model)
    return list(found.values())


def find(name: str) -> OllamaModel | None:
    """The model that `[HOST/][NAMESPACE/]MODEL[:TAG]` means to Ollama, if it is here."""
    match = _NAME.fullmatch(name)
    if not match:
        return None
    host, namespace, model, tag = match.groups()
    key = _key(host or _HOST, namespace or _NAMESPACE, model, tag or _TAG)
    return next((each for each in models() if each.key == key), None)


def other_tags(name: str) -> list[str]:
    """The names that differ from this one only in their tags."""
    stem = name.partition(":")[0].lower()
    return [model.name for model in models() if model.name.partition(":")[0].lower() == stem]


def _key(host: str, *parts: str) -> tuple[str, ...]:
    """What identifies a model. Ollama ignores the case of letters."""
    host = host.lower()
    return (_SAME_HOSTS.get(host, host), *(part.lower() for part in parts))


def _models_in(store: Path) -> Iterator[OllamaModel]:
    folder = store / "manifests"
    try:
        paths = sorted(folder.glob("*/*/*/*"))
    except OSError:  # The service's folder may be closed to this user.
        return
    for path in paths:
        model = OllamaModel(store, *path.relative_to(folder).parts)
        if _NAME.fullmatch(model.full_name):
            yield model


def _read(name: str, path: Path) -> str:
    try:
        if not path.is_file() or path.stat().st_size > _MAX_TEXT_BYTES:
            raise _broken(name, f"{path} is not a file of at most {_MAX_TEXT_BYTES >> 20} MiB")
        return path.read_bytes().decode(errors="replace")
    except OSError as error:
        raise ModelError(f"cannot read Ollama's {name}: {path}: {error.strerror}") from error


def _read_json(name: str, path: Path) -> Any:
    try:
        document = json.loads(_read(name, path))
    except (ValueError, RecursionError) as error:
        raise _broken(name, f"{path} is not valid JSON") from error
    if is_too_deep(document):
        raise _broken(name, f"{path} is nested too deeply")
    return document


def _broken(name: str, problem: str) -> ModelError:
    return ModelError(f"Ollama's {name} is broken: {problem}; `ollama pull {name}` repairs it")

"""Listing, describing, loading and unloading models, in each dialect's shape."""

import asyncio
import hashlib
import json
import math
import time
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

from pydantic import AliasChoices, Field
from starlette.requests import Request
from starlette.responses import Response

from stretto import models as families
from stretto.base.errors import StrettoError
from stretto.base.settings import PictureSettings
from stretto.chat.body import Body
from stretto.compat.ollama.towers import holds_tower
from stretto.formats.constants import PoolingType
from stretto.models.encoders import ENCODERS
from stretto.models.encoders.graphs import RANK, file_pooling
from stretto.planning.towers import choose_tower
from stretto.server.body import read_body
from stretto.server.catalog import Offer
from stretto.server.models import Models, models_of, offer_for, offer_or_adapter, service_for
from stretto.server.router import Router
from stretto.server.wire import Json, json_response, timestamp
from stretto.store.checkpoint import Checkpoint
from stretto.store.ollama_presets import preset_of
from stretto.store.opening import open_text_model
from stretto.store.presets import NO_PRESET, Preset
from stretto.store.projectors import projectors_beside
from stretto.store.resolve import find_foreign
from stretto.text.chat_format import ChatFormat
from stretto.text.template import ChatTemplate
from stretto.text.vocabulary import Vocabulary

router = Router()

_NEVER = 2**32  # the time of expiry that stands for none
_CACHED_HEADERS = 1024
_DEFAULTS_IN_A_SUMMARY = (
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "repeat_penalty",
    "max_tokens",
    "seed",
)


class Chosen(Body):
    """The body of a route that acts on one model. Older Ollama clients call the field `name`."""

    without_effect = frozenset({"verbose", "insecure"})
    model: str | None = Field(default=None, validation_alias=AliasChoices("model", "name"))


@dataclass(frozen=True)
class Header:
    """What a model's file says of itself. It is read without loading the model."""

    size: int = 0
    modified: float = 0.0
    details: Json = field(default_factory=dict)  # as Ollama has them
    info: Json = field(default_factory=dict)  # the metadata's numbers and short texts
    error: StrettoError | None = None  # if the file cannot be read
    has_tower: bool = False  # whether the file holds a vision tower too, as Ollama's do


def _header(path: Path) -> Header:
    try:
        status = path.stat()
    except OSError as error:
        return Header(error=StrettoError(f"cannot read {path.name}: {error.strerror}"))
    return _read_header(path, status.st_size, status.st_mtime)


@lru_cache(_CACHED_HEADERS)
def _read_header(path: Path, size: int, modified: float) -> Header:
    if path.is_dir():
        size = sum(each.stat().st_size for each in path.glob("*.safetensors"))
        return Header(size, modified, {"format": "safetensors"})
    try:
        with closing(open_text_model(path)) as file:
            family = file.metadata.text("general.architecture")
            details = {
                "parent_model": "",
                "format": "gguf",
                "family": family,
                "families": [family],
                "parameter_size": families.parameter_size(file),
                "quantization_level": file.quantisation,
            }
            values = file.metadata.values.items()
            info = {key: value for key, value in values if isinstance(value, str | int)}
            if family in ENCODERS and file_pooling(file) == RANK:  # Only its tensors may say so.
                info[f"{family}.pooling_type"] = PoolingType.RANK.value
            info["general.parameter_count"] = file.parameters
            return Header(file.size, modified, details, info, has_tower=holds_tower(file))
    except StrettoError as error:
        return Header(size, modified, {"format": "gguf"}, error=StrettoError(str(error)))


def _preset(offer: Offer) -> Preset:
    """What an Ollama manifest adds to the model. Loading it explains a manifest that is broken."""
    with suppress(StrettoError):
        foreign = find_foreign(offer.source) if offer.path.parent.name == "blobs" else None
        if foreign and foreign.ollama:
            return preset_of(foreign.ollama.read())
    return NO_PRESET


def _parameter_lines(preset: Preset) -> str:
    """A preset's parameters in Ollama's form, where each value of a list has its own line."""
    parameters = dict(preset.options)
    if "max_tokens" in parameters:
        parameters["num_predict"] = parameters.pop("max_tokens")
    if preset.context:
        parameters["num_ctx"] = preset.context
    return "\n".join(
        f"{name} {json.dumps(each, ensure_ascii=False)}"
        for name, value in parameters.items()
        for each in (value if isinstance(value, list) else [value])
    )


def _context(models: Models, offer: Offer) -> int | None:
    """The context of a loaded model, or else the one that its flags or its file ask for."""
    service = models.service_if_loaded(offer.name)
    if service:
        return service.context
    header = _header(offer.path)
    own: int | None = header.info.get(f"{header.details.get('family')}.context_length")
    asked = _preset(offer).context
    if asked:
        own = min(asked, own or asked)
    return offer.keywords.get("ctx_size") or own


def _sees_pictures(models: Models, offer: Offer) -> bool:
    """Whether a loaded model has a vision tower, or else whether the model would find one."""
    service = models.service_if_loaded(offer.name)
    if service:
        return not service.encoder and service.model.sees_pictures
    header = _header(offer.path)
    given = {name: offer.keywords.get(name) for name in PictureSettings.names()}
    with suppress(StrettoError, OSError):
        settings = PictureSettings().changed(given)
        if offer.path.is_dir():
            from stretto.store.convert_tower import has_tower

            return settings.mmproj_auto and has_tower(Checkpoint.in_folder(offer.path))
        projector = _preset(offer).projector
        found = (projector,) if projector else tuple(projectors_beside(offer.path))
        if settings.mmproj or found or header.has_tower:
            return _finds_tower(offer.path, projector, settings, (header.modified, found))
    return False


@lru_cache(_CACHED_HEADERS)
def _finds_tower(
    path: Path, projector: Path | None, settings: PictureSettings, version: object
) -> bool:
    """`version` only keeps an answer from being used after the files have changed."""
    with closing(open_text_model(path)) as file:
        tower, _ = choose_tower(replace(file, projector=projector), settings)
    return tower is not None


def _openai_entry(models: Models, offer: Offer, adapter: str | None = None) -> Json:
    if adapter:  # `parent` is vLLM's field.
        names = {"id": adapter, "display_name": adapter, "parent": offer.name}
        return _openai_entry(models, offer) | names
    inputs = ["text", "image"] if _sees_pictures(models, offer) else ["text"]
    return {
        "id": offer.name,
        "object": "model",
        "created": models.started,
        "owned_by": "stretto",
        "status": {"value": models.state(offer.name)},  # as in llama-server's router
        "architecture": {"input_modalities": inputs, "output_modalities": ["text"]},
        # Anthropic's clients ask at the same path.
        "type": "model",
        "display_name": offer.name,
        "created_at": timestamp(models.started),
        "lifecycle": "active",
        "max_input_tokens": _context(models, offer),
    }


@router.get("/models")
@router.get("/v1/models")
async def list_models(http: Request) -> Response:
    models = models_of(http)
    entries = await asyncio.to_thread(
        lambda: [_openai_entry(models, *each) for each in models.catalog.menu()]
    )
    # Codex reads `models`, and falls back to its own defaults for one that is not listed there.
    return json_response({"object": "list", "data": entries, "models": [], "has_more": False})


@router.get("/v1/models/{name:path}")
async def one_model(http: Request) -> Response:
    name = http.path_params["name"]
    if not name:
        return await list_models(http)
    named = await offer_or_adapter(http, name)
    return json_response(await asyncio.to_thread(_openai_entry, models_of(http), *named))


@router.post("/models/load")
async def load(http: Request) -> Response:
    body = await read_body(http, Chosen)
    await service_for(http, body.model)
    return json_response({"success": True})


@router.post("/models/unload")
async def unload(http: Request) -> Response:
    body = await read_body(http, Chosen)
    await unload_model(http, await offer_for(http, body.model))
    return json_response({"success": True})


async def unload_model(http: Request, offer: Offer) -> None:
    """Return when the model has finished its requests and left memory."""
    for unloaded in models_of(http).residents.unload(offer.name):
        await asyncio.wrap_future(unloaded)


def _ollama_entry(offer: Offer, adapter: str | None = None) -> Json:
    header = _header(offer.path)
    name = adapter or offer.name
    identity = f"{name} {header.size} {header.modified}"
    return {
        "name": name,
        "model": name,
        "modified_at": timestamp(header.modified),
        "size": header.size,
        "digest": hashlib.sha256(identity.encode(errors="replace")).hexdigest(),
        "details": header.details,
    }


@router.get("/api/tags")
async def tags(http: Request) -> Response:
    catalog = models_of(http).catalog
    entries = await asyncio.to_thread(lambda: [_ollama_entry(*each) for each in catalog.menu()])
    return json_response({"models": entries})


@router.get("/api/ps")
async def running(http: Request) -> Response:
    models = models_of(http)

    def entries() -> list[Json]:
        found = []
        for resident, service in models.services():
            seconds_left = min(resident.idle_seconds_left, resident.keep_alive)
            expiry = time.time() + seconds_left if math.isfinite(seconds_left) else _NEVER
            loaded = {
                "size": service.ram_bytes + service.gpu_bytes,
                "size_vram": service.gpu_bytes,
                "context_length": service.context,
                "expires_at": timestamp(min(expiry, _NEVER)),
            }
            found.append(_ollama_entry(service.offer) | loaded)
        return found

    return json_response({"models": await asyncio.to_thread(entries)})


def _chat_traits(models: Models, offer: Offer) -> tuple[str, list[str]]:
    """A model's chat template and what it can do in a chat. An encoder has neither."""
    given = offer.keywords.get("chat_template")
    service = models.service_if_loaded(offer.name)
    template: ChatTemplate | None = service.template if service else None
    if service is None and offer.path.is_file():
        with suppress(StrettoError), closing(open_text_model(offer.path)) as file:
            families.read_config(file, 1)  # It refuses what is no language model.
            metadata = _preset(offer).applied_to_file(file).metadata
            template = ChatTemplate(Vocabulary(metadata), given)
    if template is None:
        return "", ["completion"] if offer.path.is_dir() else []
    reasons = ChatFormat(template).reasons
    return template.source, ["completion", "tools", *(["thinking"] if reasons else [])]


def _described(models: Models, offer: Offer) -> Json:
    header = _header(offer.path)
    if header.error:
        raise offer.without_folders(StrettoError(str(header.error)))
    preset = _preset(offer)
    family = header.details.get("family")
    template, capabilities = _chat_traits(models, offer)
    pooling = header.info.get(f"{family}.pooling_type")
    if pooling == PoolingType.RANK:
        capabilities = ["rerank"]
    elif offer.pooling or pooling in (1, 2, 3) or family in ENCODERS:
        capabilities.append("embedding")
    if _sees_pictures(models, offer):
        capabilities.append("vision")
    info: dict[str, Any] = dict(header.info)
    if family:
        info[f"{family}.context_length"] = _context(models, offer)
    return {
        "details": header.details,
        "modified_at": timestamp(header.modified),
        "modelfile": "",
        "parameters": _parameter_lines(preset),
        "system": preset.system,
        "messages": list(preset.messages),
        "template": template,
        "model_info": info,
        "capabilities": capabilities,
    }


@router.post("/api/show")
async def show(http: Request) -> Response:
    """Chat apps ask this of every listed model, so it loads none."""
    offer, _ = await offer_or_adapter(http, (await read_body(http, Chosen)).model)
    return json_response(await asyncio.to_thread(_described, models_of(http), offer))


def summary(models: Models, offer: Offer) -> Json:
    """A model as the chat page lists it. Only a loaded one has sampling defaults."""
    header = _header(offer.path)
    family = header.details.get("family")
    service = models.service_if_loaded(offer.name)
    defaults = None
    if service and not service.encoder:
        options = service.chat.defaults
        defaults = {name: getattr(options, name) for name in _DEFAULTS_IN_A_SUMMARY}
        defaults["system"] = service.model.preset.system
    more = {"size": header.size, "chats": family not in ENCODERS, "defaults": defaults}
    return _openai_entry(models, offer) | more

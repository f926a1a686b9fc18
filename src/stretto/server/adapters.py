"""llama-server's routes for a model's LoRA adapters."""

from starlette.requests import Request
from starlette.responses import Response

from stretto.base.errors import InputError
from stretto.chat.body import Body, validate
from stretto.chat.fields import AdapterScale
from stretto.server.body import parse_body, read_bytes
from stretto.server.models import models_of, service_for
from stretto.server.router import Router
from stretto.server.wire import json_response
from stretto.server.workers import in_worker

PATH = "/lora-adapters"

router = Router()


class NewScales(Body):
    """The list that a POST has as its body."""

    lora: list[AdapterScale]


@router.get(PATH)
async def list_adapters(http: Request) -> Response:
    service = await service_for(http, http.query_params.get("model"))
    if service.encoder:
        return json_response([])
    adapters = service.model.adapters
    shows_folders = models_of(http).catalog.answers_any_name  # as in /props
    entries = zip(adapters.names, adapters.choices, adapters.defaults, strict=True)
    return json_response(
        [
            {
                "id": number,
                "name": name,
                "path": choice.path if shows_folders else name,
                "scale": scale,
            }
            for number, (name, choice, scale) in enumerate(entries)
        ]
    )


@router.post(PATH)
async def set_scales(http: Request) -> Response:
    """Set the scales of later requests that give none. Those under way keep theirs."""
    raw = await read_bytes(http)
    if not raw.lstrip().startswith(b"["):
        raise InputError('the body must be a JSON list, such as [{"id": 0, "scale": 1}]')
    wrapped = b'{"lora":%b}' % raw
    body = await in_worker(http, lambda pause: validate(NewScales, parse_body(wrapped, pause)))
    service = await service_for(http, http.query_params.get("model"))
    adapters = service.model.adapters
    adapters.defaults = adapters.scales((each.id, each.scale) for each in body.lora)
    models_of(http).adapter_scales[service.offer.name] = adapters.defaults
    return json_response({"success": True})

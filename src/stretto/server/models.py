"""From a request's `model` to a loaded model, which stays in memory until the request ends."""

import asyncio
import math
import re
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from starlette.requests import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from stretto.base.errors import ClientLeftError, InputError, StrettoError
from stretto.chat.body import Body
from stretto.runtime.host import Host
from stretto.runtime.residents import Resident, Residents
from stretto.server.catalog import Catalog, Offer, UnknownModelError
from stretto.server.wire import SERVICE, Service
from stretto.server.workers import client_leaves

_RELEASE = "stretto.release"  # in a request's scope: the function that ends its lease
_DURATION_PART = re.compile(r"([0-9]*\.?[0-9]+)(ms|s|m|h)")
_UNIT_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600}


class Named(Body):
    """A request that may say which model it is for."""

    model: str | None = None


class Models:
    """A server's catalog, and those of its models that are in memory."""

    def __init__(
        self,
        catalog: Catalog,
        load: Callable[[Offer, Host], Service],
        host: Host,
        max_models: int = 0,
        *,
        is_offline: bool = False,
    ) -> None:
        self.catalog = catalog
        self.host = host
        self.is_offline = is_offline
        self.started = int(time.time())
        self.residents: Residents[Service] = Residents(host, max_models)
        self.being_deleted: set[Path] = set()  # Only the event loop uses it.
        # What `POST /lora-adapters` has set, by the model's name. It outlasts an unloading.
        self.adapter_scales: dict[str, tuple[float, ...]] = {}
        self._load_service = load

    def _load(self, offer: Offer, host: Host) -> Service:
        service = self._load_service(offer, host)
        scales = self.adapter_scales.get(offer.name)
        if scales and not service.encoder and len(scales) == len(service.model.adapters.names):
            service.model.adapters.defaults = scales
        return service

    def load_now(self, offer: Offer) -> Service:
        """Load a model on the caller's thread, before the server takes requests."""
        load = partial(self._load, offer, self.host)
        service = load()
        self.residents.adopt(offer.name, service, load, offer.keep_alive)
        return service

    def lease(self, offer: Offer) -> Resident[Service]:
        """Keep a model in memory. It is loaded again if its file has changed.

        A server's one fixed model outlives its file, unless it has failed to read from it.
        """
        if offer.path in self.being_deleted:
            raise UnknownModelError(f"the model {offer.name!r} is being deleted", "model")
        for resident, service in self.services():
            if resident.name == offer.name and resident.takes_leases and _has_lost_file(service):
                self.residents.unload(resident.name)
        version = None if self.catalog.answers_any_name else offer.file_version()
        load = partial(self._load, offer, self.host)
        return self.residents.lease(offer.name, load, offer.keep_alive, version)

    def unload_withdrawn(self) -> None:
        """Unload the models that the catalog has lost, since no request can name them."""
        offered = {offer.name for offer in self.catalog.last_scanned}
        for resident in self.residents.loaded():
            if resident.name not in offered:
                self.residents.unload(resident.name)

    def services(self) -> list[tuple[Resident[Service], Service]]:
        """The loaded models. The caller must not keep them, or their memory would not return."""
        futures = [(resident, resident.loaded) for resident in self.residents.loaded()]
        return [(resident, future.result()) for resident, future in futures if future.done()]

    def service_if_loaded(self, name: str) -> Service | None:
        return next((service for each, service in self.services() if each.name == name), None)

    def state(self, name: str) -> str:
        """One of "loaded", "loading" and "unloaded", which are llama-server's words."""
        if self.service_if_loaded(name):
            return "loaded"
        is_loading = any(each.name == name for each in self.residents.loading())
        return "loading" if is_loading else "unloaded"

    @property
    def is_busy(self) -> bool:
        """Whether any model has requests."""
        return any(service.is_busy for _, service in self.services())

    def close(self) -> None:
        self.residents.close()


def _has_lost_file(service: Service) -> bool:
    """Whether a read has found the model's file changed, so that its requests fail."""
    is_language_model = service.template is not None  # Only those read a file after loading.
    return is_language_model and any(shard.has_changed for shard in service.model.file.shards)


def models_of(http: Request) -> Models:
    models: Models = http.app.state.models
    return models


async def offer_for(http: Request, name: str | None) -> Offer:
    """The named model. The stores are read again if the name is new or its file has gone."""
    models = models_of(http)
    catalog = models.catalog
    offer = catalog.known(name)
    try:
        if offer and (catalog.answers_any_name or offer.file_version() is not None):
            return offer
        return await asyncio.to_thread(catalog.find, name, fresh=offer is not None)
    finally:
        models.unload_withdrawn()


async def offer_or_adapter(http: Request, name: str | None) -> tuple[Offer, str | None]:
    """The named model, or else the model that has an adapter of this name, with that adapter."""
    offer, adapter = models_of(http).catalog.with_adapter(name) or (None, None)
    return await offer_for(http, offer.name if offer else name), adapter


async def service_for(http: Request, name: str | None, keep_alive: Any = None) -> Service:
    """The named model, once it is loaded. From here on, `service_of` gives it too.

    The request's body must have been read. `keep_alive` is Ollama's field of that name.
    """
    models = models_of(http)
    idle_seconds = None if keep_alive is None else keep_alive_seconds(keep_alive)
    offer, adapter = await offer_or_adapter(http, name)
    resident = models.lease(offer)
    http.scope[_RELEASE] = partial(models.residents.release, resident, idle_seconds)
    if not resident.loaded.done():
        loading = asyncio.wrap_future(resident.loaded)
        leaving = asyncio.create_task(client_leaves(http))
        either: list[asyncio.Future[Any]] = [loading, leaving]
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        leaving.cancel()
        if loading.cancel():
            raise ClientLeftError
        loading.exception()  # Otherwise asyncio would log it as overlooked.
    try:
        service = resident.loaded.result()
    except StrettoError as error:
        raise offer.without_folders(error) from None
    if adapter:
        service = replace(service, adapter=adapter)
    http.scope[SERVICE] = service
    return service


def keep_alive_seconds(value: Any) -> float:
    """Ollama's `keep_alive`: seconds, or a duration such as "1h30m". A negative one is for ever."""
    text = str(value).strip().removeprefix("-")
    if isinstance(value, bool) or len(text) > 64:
        text = ""
    if re.fullmatch(r"[0-9]*\.?[0-9]+", text):
        seconds = float(text)
    elif text and not _DURATION_PART.sub("", text):
        parts = _DURATION_PART.findall(text)
        seconds = sum(float(number) * _UNIT_SECONDS[unit] for number, unit in parts)
    else:
        message = f'keep_alive must be seconds or a duration such as "5m", not {value!r:.40}'
        raise InputError(message, "keep_alive")
    return math.inf if seconds and str(value).strip().startswith("-") else seconds


def releasing_models(app: ASGIApp) -> ASGIApp:
    """End each request's lease when its response has been sent, streamed or not."""

    async def releasing(scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await app(scope, receive, send)
        finally:
            scope.pop(SERVICE, None)  # An idle connection keeps its last scope.
            if _RELEASE in scope:
                scope.pop(_RELEASE)()

    return releasing

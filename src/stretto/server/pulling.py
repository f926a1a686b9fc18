"""Ollama's routes that change what is on disk: pulling a model from the hub, and deleting one."""

import asyncio
import hashlib
import ipaddress
import threading
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from stretto.base.errors import (
    BusyError,
    ClientLeftError,
    InputError,
    StrettoError,
    as_stretto_error,
)
from stretto.server.body import read_body
from stretto.server.catalog import Offer, UnknownModelError
from stretto.server.guard import API_KEY
from stretto.server.management import Chosen, unload_model
from stretto.server.models import Models, models_of
from stretto.server.router import Router
from stretto.server.wire import Json, json_response, streamed, to_json
from stretto.server.workers import client_leaves
from stretto.store import library
from stretto.store.hub_names import HubName, hub_name
from stretto.store.progress import reported_to

router = Router(prefix="/api")

MAX_PULLS = 4  # at a time
_REPORT_SECONDS = 0.2  # between two lines of progress
_pull_slots = threading.BoundedSemaphore(MAX_PULLS)


class Pull(Chosen):
    """The body of `/api/pull`."""

    stream: bool = True


def check_may_change_files(http: Request) -> None:
    """These routes fill and empty a disk, so they trust fewer clients than the others do."""
    origin = http.headers.get("origin")
    if origin and origin.partition("://")[2].lower() != http.headers.get("host", "").lower():
        raise HTTPException(403, "a page of another origin may not pull or delete models")
    if not (http.scope.get(API_KEY) or _is_loopback(http)):
        message = "only this machine, or a client with the --api-key, may pull or delete models"
        raise HTTPException(403, message)
    if models_of(http).catalog.answers_any_name:
        raise InputError(
            "this server has one fixed model; start it without a MODEL to pull or delete models",
            "model",
        )


def _is_loopback(http: Request) -> bool:
    try:
        return ipaddress.ip_address(http.client.host if http.client else "").is_loopback
    except ValueError:
        return False


def _on_the_hub(name: str | None) -> HubName:
    """Read a name as one on the hub, whatever file or folder it may also spell."""
    text = name or ""
    found = None
    try:
        found = hub_name(text) or hub_name(f"hf.co/{text}")
    except StrettoError:
        found = None
    if found is None or found.file or text.startswith(("/", ".", "~")):
        message = f"{text!r:.80} is no name on Hugging Face; write owner/repo or owner/repo:QUANT"
        raise InputError(message, "model")
    return found


class _Download:
    """A pull on a thread of its own. It ends at its next report once it has been cancelled."""

    def __init__(self, models: Models, name: HubName) -> None:
        self.latest: Json = {"status": "pulling manifest"}
        self.is_cancelled = False
        self._models = models
        self._name = name

    def run(self) -> None:
        from stretto.store import downloads  # The hub's client is slow to import.

        repository = self._name.repository
        quant = self._name.quant
        if not _pull_slots.acquire(blocking=False):
            raise BusyError(f"{MAX_PULLS} models are being pulled already; try again later")
        try:
            with reported_to(self._report):
                entry = library.find(repository, quant) or downloads.pull(
                    repository, quant, offline=self._models.is_offline
                )
            offer = Offer(entry.name, entry.name, entry.path, is_default=entry.is_default)
            self._models.catalog.add(offer)
        except Exception as error:
            raise as_stretto_error(error, f"{repository} cannot be pulled") from None
        finally:
            _pull_slots.release()

    def _report(self, label: str, done: int, total: int) -> None:
        if self.is_cancelled:
            raise ClientLeftError
        digest = f"sha256:{hashlib.sha256(label.encode()).hexdigest()}"  # It keys a client's bar.
        self.latest = {"status": label, "digest": digest, "total": total, "completed": done}


async def _progress(http: Request, download: _Download) -> AsyncGenerator[Json, None]:
    """The download's progress, up to its success. A part that has arrived is kept for next time."""
    running = asyncio.create_task(asyncio.to_thread(download.run))
    running.add_done_callback(lambda task: task.cancelled() or task.exception())
    leaving = asyncio.create_task(client_leaves(http))
    reported = None
    try:
        while True:
            is_done = running.done()
            if download.latest is not reported:
                reported = download.latest
                yield reported
            if is_done:
                running.result()
                yield {"status": "success"}
                return
            if leaving.done():
                raise ClientLeftError
            await asyncio.wait([running], timeout=_REPORT_SECONDS)
    finally:
        download.is_cancelled = True
        leaving.cancel()


@router.post("/pull")
async def pull(http: Request) -> Response:
    check_may_change_files(http)
    body = await read_body(http, Pull)
    reports = _progress(http, _Download(models_of(http), _on_the_hub(body.model)))
    if not body.stream:
        return json_response([report async for report in reports][-1])

    async def lines() -> AsyncIterator[str]:
        async with aclosing(reports):
            async for report in reports:
                yield to_json(report) + "\n"

    return streamed(
        lines(), lambda error: to_json({"error": str(error)}) + "\n", "application/x-ndjson"
    )


@router.delete("/delete")
async def delete(http: Request) -> Response:
    """Delete one quantisation from Stretto's own cache. Other programs' files are never touched."""
    check_may_change_files(http)
    models = models_of(http)
    given = (await read_body(http, Chosen)).model
    name = _on_the_hub(given)
    entry = await asyncio.to_thread(_stored_entry, name)
    offers = await asyncio.to_thread(models.catalog.offers, fresh=True)
    offers = [offer for offer in offers if entry and offer.path == entry.path]
    # The same name may be that of Ollama's copy, and then it does not mean Stretto's own.
    meant = models.catalog.known(given)
    if not (entry and offers) or (meant and meant.path != entry.path):
        message = f"{given!r:.80} is not among the served models that Stretto has downloaded"
        raise UnknownModelError(message, "model")
    names = {offer.name for offer in offers}
    stays = (*models.residents.loaded(), *models.residents.loading())
    if any(resident.leases for resident in stays if resident.name in names):
        raise HTTPException(409, f"{entry.name} is in use; delete it when its requests have ended")
    if entry.path in models.being_deleted:
        raise HTTPException(409, f"{entry.name} is being deleted already")
    models.being_deleted.add(entry.path)  # A request would load it, or even download it again.
    try:
        for offer in offers:
            await unload_model(http, offer)
        await asyncio.to_thread(library.remove, entry.source, entry.quant)
        await asyncio.to_thread(models.catalog.remove, entry.path)
    finally:
        models.being_deleted.discard(entry.path)
    return Response()


def _stored_entry(name: HubName) -> library.Entry | None:
    """The entry that a name means. Without a QUANT, that is the default or the only one."""
    if "--" in name.repository:
        return None
    stored = library.entries(name.repository)
    if not name.quant and len(stored) == 1:
        return stored[0]
    return library.find(name.repository, name.quant)

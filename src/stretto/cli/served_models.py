"""Which models `stretto serve` offers, with which settings, and how each is loaded."""

import logging
import math
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any

from stretto.base.errors import InputError
from stretto.chat.chat_model import ChatModel
from stretto.cli.launch import Launch, ModelFlags, default_name
from stretto.cli.starting import collector_paused
from stretto.compat.flags.presets import EVERY_MODEL
from stretto.loading import load_any
from stretto.runtime.encoder import Encoder
from stretto.runtime.host import Host
from stretto.server.catalog import Catalog, Offer, canonical, offers_in_folder, offers_in_stores
from stretto.server.models import Models
from stretto.server.wire import Service
from stretto.store.resolve import resolve

log = logging.getLogger(__name__)


@contextmanager
def served_models(launch: Launch) -> Iterator[Models]:
    """The server's models. A single one is loaded now, and any others on first use."""
    server = launch.server
    models = Models(
        _catalog(launch),
        partial(_load_service, launch),
        Host(server.memory_budget << 20),
        server.models_max,
        is_offline=bool(launch.keywords.get("offline")),
    )
    with closing(models):
        if launch.is_single:
            _load_single(launch, models)
        else:
            _announce_and_preload(launch, models)
        yield models


def _catalog(launch: Launch) -> Catalog:
    server = launch.server
    configure = partial(_configured, launch)
    if launch.is_single:
        (source,) = launch.sources
        offer = Offer(launch.name, source, _resolved(launch, source))
        return Catalog([offer], configure=configure, answers_any_name=True)
    sources = [(default_name(source), source) for source in launch.sources]
    sources += [(name, each.source) for name, each in launch.presets.items() if each.source]
    named = [Offer(name, source, _resolved(launch, source)) for name, source in sources]
    if server.models_dir:
        folder = Path(server.models_dir).expanduser().resolve()
        if not folder.is_dir():
            raise InputError(f"--models-dir must name a folder, and there is none at {folder}")
        return Catalog(named, partial(offers_in_folder, folder), configure)
    return Catalog(named, tuple if launch.sources else offers_in_stores, configure)


def _resolved(launch: Launch, source: str) -> Path:
    """A model's file. It is downloaded or converted now, so that no request waits for that."""
    return resolve(source, offline=bool(launch.keywords.get("offline")))


def _sections_for(launch: Launch, name: str) -> list[ModelFlags]:
    """The sections of the presets that apply to a model, the weakest first."""
    own = [each for key, each in launch.presets.items() if canonical(key) == canonical(name)]
    return [launch.presets.get(EVERY_MODEL, ModelFlags()), *own]


def _configured(launch: Launch, offer: Offer) -> Offer:
    """The offer with its settings. As in llama-server, the command line wins over a preset."""
    flags: dict[str, Any] = {}
    for section in _sections_for(launch, offer.name):
        flags |= section.flags
    flags |= {name: value for name, value in launch.keywords.items() if value is not None}
    pooling = flags.pop("pooling", None)
    keep_alive = flags.pop("keep_alive", -1)
    if launch.server.keep_alive is not None:
        keep_alive = launch.server.keep_alive
    return replace(
        offer,
        keywords=flags,
        pooling=launch.server.pooling or pooling,
        keep_alive=math.inf if keep_alive < 0 else keep_alive,
    )


def _load_single(launch: Launch, models: Models) -> None:
    (offer,) = models.catalog.offers()
    if launch.hf_file and offer.path.name != PurePosixPath(launch.hf_file).name:
        raise InputError(
            f"{offer.source} is {offer.path.name}, not {launch.hf_file}; check --hf-file, "
            "or download that file and name it with -m"
        )
    service = models.load_now(offer)
    translation = launch.translation
    if launch.server.cpu_strict and service.has_remote_devices:
        translation.ignored[translation.origin("cpu_strict")] = "Ray's actors are not pinned"
    for notice in translation.report():
        log.info("%s", notice)


def _announce_and_preload(launch: Launch, models: Models) -> None:
    offers = models.catalog.offers()
    for notice in launch.translation.report():
        log.info("%s", notice)
    known = {canonical(offer.name) for offer in offers} | {EVERY_MODEL}
    for name in launch.presets:
        if canonical(name) not in known:
            log.warning("the preset [%s] is for no model that this server has yet", name)
    log.info("models: %s", ", ".join(offer.name for offer in offers) or "none yet")
    for offer in offers:
        asked = [each.loads_on_startup for each in _sections_for(launch, offer.name)]
        if next((each for each in reversed(asked) if each is not None), False):
            resident = models.lease(offer)
            resident.loaded.add_done_callback(
                lambda _, resident=resident: models.residents.release(resident)  # type: ignore[misc]
            )


@collector_paused()
def _load_service(launch: Launch, offer: Offer, host: Host) -> Service:
    """Load one of the server's models on its Host."""
    loaded = _load(launch, offer, host)
    log.info("%s", loaded.plan if isinstance(loaded, Encoder) else loaded.model.plan)
    return Service(loaded, offer)


def _load(launch: Launch, offer: Offer, host: Host) -> ChatModel | Encoder:
    """Load the model, if need be without an expert profile that only a variable has named.

    Such a variable may be left over from another model, and a profile changes only speed.
    """
    origin = launch.translation.origin("moe_expert_profile")
    try:
        return load_any(offer.source, offer.keywords, host, offer.pooling, launch.preset)
    except InputError as error:
        if error.field != "moe_expert_profile" or origin.startswith("-"):
            raise
        log.info("%s is left out: %s", origin, error)
    keywords = {**offer.keywords, "moe_expert_profile": None}
    return load_any(offer.source, keywords, host, offer.pooling, launch.preset)

"""The models that a server offers, by name. A request can choose among them, and never a path."""

import difflib
import logging
import math
import os
import re
import stat
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from stretto.base.errors import InputError, ModelError, StrettoError
from stretto.base.lora import AdapterSettings
from stretto.formats.model_file import SHARD
from stretto.store import checkpoint, gguf_names, library
from stretto.store.listing import all_models

log = logging.getLogger(__name__)

_NAMES_IN_AN_ERROR = 40
# The stores are read again at most this often, however many requests name an unknown model.
_RESCAN_SECONDS = 1.0
_FOLDERS = re.compile(r"""(?<![^\s'"(])/(?:[^/\s]+/)+""")  # an absolute path, up to its last part
_HUB_PREFIX = re.compile(r"^(hf|huggingface)\.co/")


class UnknownModelError(InputError):
    """A request names a model that the server does not offer."""


@dataclass(frozen=True)
class Offer:
    """A model that the server loads when a request names it."""

    name: str
    source: str  # as `resolve` takes it
    path: Path  # of its GGUF file, or of a folder of safetensors that is yet to be converted
    keywords: Mapping[str, Any] = field(default_factory=dict)  # for `Config`
    pooling: str | None = None
    keep_alive: float = math.inf
    is_default: bool = False  # whether its name without the :QUANT means it

    @cached_property
    def adapter_names(self) -> list[str]:
        """The names of its LoRA adapters, which requests can give in place of its own."""
        given = {name: self.keywords.get(name) for name in AdapterSettings.names()}
        names = AdapterSettings().changed(given).adapter_names
        return [name for name in names if canonical(name) != canonical(self.name)]

    def adapter_called(self, name: str | None) -> str | None:
        wanted = canonical(name or "")
        return next((each for each in self.adapter_names if canonical(each) == wanted), None)

    def file_version(self) -> tuple[int, ...] | None:
        """A value that changes when its file is replaced or written to. None if that is gone."""
        try:
            status = self.path.stat()
        except OSError:
            return None
        is_folder = stat.S_ISDIR(status.st_mode)
        return () if is_folder else (status.st_ino, status.st_size, status.st_mtime_ns)

    def without_folders(self, error: StrettoError) -> StrettoError:
        """An error of this model for a client, who has no business with the server's folders."""
        message = str(error)
        if self.path.parent.name:
            message = message.replace(f"{self.path.parent}{os.sep}", "")
        message = _FOLDERS.sub("", message)
        if message == str(error):
            return error
        if isinstance(error, InputError):
            return InputError(message, error.field)
        return type(error)(message)


def canonical(name: str) -> str:
    """The form in which names are compared. Clients add ":latest", and users drop ".gguf"."""
    return name.lower().removesuffix(":latest").removesuffix(".gguf")


def offers_in_folder(folder: Path) -> list[Offer]:
    """Each model's file under its stem, and each subfolder that holds a model under its name."""
    offers = []
    try:
        children = sorted(folder.iterdir())
    except OSError as error:
        log.warning("cannot read %s: %s", folder, error.strerror)
        return []
    for file in gguf_names.model_files([each.name for each in children if each.is_file()]):
        shard = SHARD.fullmatch(file)
        name = shard[1] if shard else Path(file).stem
        offers.append(Offer(name, str(folder / file), folder / file))
    for child in children:
        try:
            names = [each.name for each in child.iterdir()] if child.is_dir() else []
            if checkpoint.weight_files(names):
                offers.append(Offer(child.name, str(child), child))
            elif gguf_names.model_files(names):
                _, file = gguf_names.choose_gguf(str(child), names, None)
                offers.append(Offer(child.name, str(child / file), child / file))
        except (OSError, ModelError) as error:
            log.debug("skipped %s: %s", child, error)
    return offers


def offers_in_stores() -> list[Offer]:
    """All that `stretto list` shows. A model that it lists by its path gets the last part."""
    offers = []
    defaults = {entry.path for entry in library.entries() if entry.is_default}
    for listed in all_models():
        name = Path(listed.name).name if Path(listed.name).is_absolute() else listed.name
        offers.append(Offer(name, listed.name, listed.path, is_default=listed.path in defaults))
    return offers


class Catalog:
    """Finds offers by name. Its methods may read folders, so call them off the event loop."""

    def __init__(
        self,
        named: Sequence[Offer],
        scan: Callable[[], Iterable[Offer]] = tuple,
        configure: Callable[[Offer], Offer] = lambda offer: offer,
        *,
        answers_any_name: bool = False,
    ) -> None:
        """`scan` finds further models, which may come and go. `configure` adds their settings."""
        self.answers_any_name = answers_any_name
        self._named = list(map(configure, named))
        self._scan = scan
        self._configure = configure
        self.last_scanned = list(self._named)
        self._scanned_at = -math.inf
        seen: dict[str, Offer] = {}
        for offer in self._named:
            other = seen.setdefault(canonical(offer.name), offer)
            if other is not offer:
                raise InputError(
                    f"{other.source} and {offer.source} would both be called {offer.name}; "
                    "rename one, or name them in the sections of a --models-preset file"
                )

    def offers(self, *, fresh: bool = False) -> list[Offer]:
        """Every offer. Where two have one name, the one that was named or found first counts."""
        if fresh or time.monotonic() - self._scanned_at > _RESCAN_SECONDS:
            by_name: dict[str, Offer] = {}
            for offer in (*self._named, *map(self._configure, self._scan())):
                by_name.setdefault(canonical(offer.name), offer)
            self.last_scanned = list(by_name.values())
            self._scanned_at = time.monotonic()
        return self.last_scanned

    def known(self, name: str | None) -> Offer | None:
        """The offer of this name as of the last scan. This reads nothing, and so is quick."""
        if self.answers_any_name:
            return self._named[0]
        offers = self.last_scanned
        if not name:
            return offers[0] if len(offers) == 1 else None
        # Ollama's copy of a repository has hf.co/ in its name, and Stretto's own has not.
        for wanted in (canonical(name), _HUB_PREFIX.sub("", canonical(name))):
            exact = [each for each in offers if canonical(each.name) == wanted]
            # A name without its :QUANT means the default one, or else the only one.
            quants = [each for each in offers if each.name.lower().rpartition(":")[0] == wanted]
            found = exact or [each for each in quants if each.is_default] or quants
            if len(found) == 1:
                return found[0]
        return None

    def with_adapter(self, name: str | None) -> tuple[Offer, str] | None:
        """The one offer with an adapter of this name, and that adapter. A model's name wins."""
        if not self.answers_any_name and self.known(name):
            return None
        found = [(offer, own) for offer in self.last_scanned if (own := offer.adapter_called(name))]
        return found[0] if len(found) == 1 else None

    def menu(self) -> list[tuple[Offer, str | None]]:
        """Each model by itself, and then with each adapter that a request can choose by name."""
        entries: list[tuple[Offer, str | None]] = []
        for offer in self.offers():
            entries.append((offer, None))
            entries += [(offer, name) for name in offer.adapter_names if self.with_adapter(name)]
        return entries

    def find(self, name: str | None, *, fresh: bool = False) -> Offer:
        """The offer of this name, or an error that lists the known names."""
        names = [offer.name for offer in self.offers(fresh=fresh)]
        offer = self.known(name)
        if offer:
            return offer
        close = difflib.get_close_matches((name or "")[:200], names, _NAMES_IN_AN_ERROR, 0.0)
        listed = ", ".join(close) + (" and more" if len(names) > len(close) else "")
        choices = f"this server has {listed}" if names else "this server has no models yet"
        if not name:
            raise InputError(f"the request must name a model; {choices}", "model")
        raise UnknownModelError(f"the model {name!r:.80} was not found; {choices}", "model")

    def add(self, offer: Offer) -> None:
        """Offer a model that has just been pulled, unless a scan finds it."""
        if all(canonical(each.name) != canonical(offer.name) for each in self.offers(fresh=True)):
            self._named.append(self._configure(offer))
            self.offers(fresh=True)

    def remove(self, path: Path) -> None:
        """Stop offering a model whose file has been deleted."""
        self._named = [offer for offer in self._named if offer.path != path]
        self.offers(fresh=True)

"""Pictures in the step loop: each is encoded only when a prefill is about to need it.

A picture whose pages are in the prefix cache is therefore never encoded again. The vision tower
runs on the engine's thread, a slice at a time between steps, so that other answers keep streaming.
"""

import logging
import time
from collections import OrderedDict
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

from stretto.base.errors import as_stretto_error
from stretto.graph.ops import Rows
from stretto.graph.step import Placeholder

log = logging.getLogger(__name__)

SLICE_SECONDS = 0.1  # for which the tower runs before the next step

# A tower's work on one picture. It yields wherever a step may run, and returns the embeddings.
Encoding: TypeAlias = Generator[None, None, Rows]


@dataclass(frozen=True)
class PromptPicture:
    """A picture of a request, or one tile of it: its place, and the means to encode it."""

    placeholder: Placeholder
    encode: Callable[[], Encoding]


class PendingPictures:
    """One request's pictures, with the embeddings that its next rows need."""

    def __init__(self, pictures: Sequence[PromptPicture], cache_salt: bytes | None) -> None:
        """Without a `cache_salt`, the request shares no embeddings with others."""
        self._pictures = pictures
        self._cache_salt = cache_salt
        self._encoded: dict[int, Placeholder] = {}  # by their starts

    def _within(self, start: int, rows: int) -> list[PromptPicture]:
        return [each for each in self._pictures if each.placeholder.overlaps(start, start + rows)]

    def first_missing(self, start: int, rows: int) -> PromptPicture | None:
        """The first picture among these rows that has no embeddings yet."""
        within = self._within(start, rows)
        return next((each for each in within if each.placeholder.start not in self._encoded), None)

    def encoded(self, start: int, rows: int) -> list[Placeholder]:
        """The pictures among these rows, with their embeddings."""
        return [self._encoded[each.placeholder.start] for each in self._within(start, rows)]

    def cache_key(self, picture: PromptPicture) -> tuple[bytes, bytes] | None:
        return None if self._cache_salt is None else (self._cache_salt, picture.placeholder.digest)

    def add(self, picture: PromptPicture, embeddings: Rows) -> None:
        placeholder = picture.placeholder
        self._encoded[placeholder.start] = replace(placeholder, embeddings=embeddings)

    def release_before(self, position: int) -> None:
        if self._encoded:
            self._encoded = {at: each for at, each in self._encoded.items() if each.end > position}


class PictureEncoder:
    """Encodes one picture at a time, and keeps the newest embeddings (vLLM's encoder cache).

    Those serve a request that resumes within a picture, or that shows it after another prefix.
    """

    def __init__(self, cache_bytes: int) -> None:
        self._cache: OrderedDict[tuple[bytes, bytes], Rows] = OrderedDict()  # oldest first
        self._free_bytes = cache_bytes
        self._picture: PromptPicture | None = None
        self._encoding: Encoding | None = None  # of that picture

    def work(self, pictures: PendingPictures, start: int, rows: int) -> None:
        """Work for one slice on the pictures among these rows. A failure raises a StrettoError."""
        deadline = time.perf_counter() + SLICE_SECONDS
        while picture := pictures.first_missing(start, rows):
            key = pictures.cache_key(picture)
            if key is not None and key in self._cache:
                self._cache.move_to_end(key)
                pictures.add(picture, self._cache[key])
                continue
            embeddings = self._encode_until(picture, deadline)
            if embeddings is None:
                return
            pictures.add(picture, embeddings)
            if key is not None:
                self._remember(key, embeddings)

    def drop_unfinished(self) -> None:
        self._picture = None
        self._encoding = None

    def _encode_until(self, picture: PromptPicture, deadline: float) -> Rows | None:
        if picture is not self._picture or self._encoding is None:
            self._picture = picture
            self._encoding = picture.encode()
        try:
            while time.perf_counter() < deadline:
                next(self._encoding)
        except StopIteration as end:
            self.drop_unfinished()
            embeddings: Rows = end.value
            return embeddings
        except Exception as error:
            log.debug("a picture could not be encoded", exc_info=True)
            self.drop_unfinished()
            raise as_stretto_error(error, "a picture could not be encoded") from error
        return None

    def _remember(self, key: tuple[bytes, bytes], embeddings: Rows) -> None:
        self._cache[key] = embeddings
        self._free_bytes -= embeddings.nbytes
        while self._free_bytes < 0:
            self._free_bytes += self._cache.popitem(last=False)[1].nbytes

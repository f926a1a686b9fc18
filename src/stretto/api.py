"""The Python interface. Only what the package `stretto` itself exports is public."""

import logging
import os
import weakref
from collections.abc import Generator, Iterable, Mapping, Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from stretto.base.errors import InputError
from stretto.compat.loading import prepare_for_loading
from stretto.config import Config, request_options
from stretto.engine.request import Completion, Piece, Request
from stretto.runtime.host import Host
from stretto.runtime.model import Model
from stretto.store.resolve import resolve, tokenizer_keys
from stretto.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)

Messages = Sequence[Mapping[str, Any]]


def load_model(
    model: str | os.PathLike[str], keywords: Mapping[str, Any], host: Host | None = None
) -> Model:
    """Load a model on the given Host, or else on a new one of its own."""
    config = Config.from_keywords(keywords)
    settings = prepare_for_loading(config.settings, config.foreign)
    path = resolve(model, offline=settings.source.offline)
    return Model(path, settings, config.sampling, host or Host())


def load_tokenizer(model: str | os.PathLike[str]) -> Tokenizer:
    """The model's tokenizer, with `encode` and `decode`. No weights are read."""
    return Tokenizer(tokenizer_keys(model))


class LLM:
    """A model in memory. Calls from several threads are batched.

    Keywords are the command line's long flags, such as `threads` and `ctx_size`. Sampling flags
    among them become the defaults of each call's own options, such as `max_tokens` and `seed`.
    """

    def __init__(self, model: str | os.PathLike[str], **keywords: Any) -> None:
        self._model = load_model(model, keywords)
        log.info("%s", self._model.plan)
        self._close = weakref.finalize(self, self._model.close)

    def chat(self, messages: Messages, **options: Any) -> Completion:
        """The assistant's next turn."""
        return self._complete(self._request(messages, options, is_chat=True))

    def generate(self, prompt: str | Iterable[int], **options: Any) -> Completion:
        """The continuation of text or token ids, without the chat template."""
        return self._complete(self._request(_listed(prompt), options, is_chat=False))

    def stream(
        self, prompt: Messages | str | Iterable[int], **options: Any
    ) -> Generator[Piece, None, None]:
        """`chat` or `generate`, piece by piece. Closing the iterator stops the generation."""
        given = _listed(prompt)
        is_chat = bool(given) and isinstance(given[0], Mapping)
        return self._pieces(self._request(given, options, is_chat=is_chat))

    def tokenize(self, text: str, add_special: bool = False) -> list[int]:
        return self._model.tokenizer.encode(text, add_special)

    def detokenize(self, ids: Iterable[int]) -> str:
        return self._model.tokenizer.decode(ids)

    def logits(self, ids: Iterable[int]) -> NDArray[np.float32]:
        """[len(ids), vocabulary]: each row predicts the token after its own."""
        return self._model.logits(_listed(ids))

    def close(self) -> None:
        """Free the model. Calls that are under way raise an error."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _pieces(self, request: Request) -> Generator[Piece, None, None]:
        yield from self._model.stream(request)  # Holding `self` keeps the model open.

    def _complete(self, request: Request) -> Completion:
        *_, last = self._model.stream(request, only_last=True)
        assert last.completion is not None
        return last.completion

    def _request(self, prompt: Any, keywords: Mapping[str, Any], *, is_chat: bool) -> Request:
        model, options = self._model, self._model.defaults.changed(request_options(keywords))
        request = (
            model.chat_request(prompt, options)
            if is_chat
            else Request(model.prompt(prompt), options)
        )
        model.engine.check(request)
        return request


def _listed(prompt: Any) -> Any:
    if isinstance(prompt, bytes | Mapping) or not isinstance(prompt, Iterable):
        raise InputError(f"a prompt cannot be of type {type(prompt).__name__}", "prompt")
    return prompt if isinstance(prompt, str) else list(prompt)

"""The Python interface. Only what the package `stretto` itself exports is public."""

import asyncio
import logging
import weakref
from collections.abc import AsyncGenerator, Generator, Iterable, Mapping, Sequence
from contextlib import aclosing, closing
from functools import partial
from typing import Any, Self, Unpack

import numpy as np
from numpy.typing import NDArray

from stretto.base.errors import BusyError, InputError
from stretto.chat.answers import Answers, BlockingAnswers
from stretto.chat.async_answers import AsyncAnswers
from stretto.chat.batches import Batch, progress_bar
from stretto.chat.call import CALL_KEYWORDS, Call, are_messages, as_list, prepare_call
from stretto.chat.chat_model import ChatModel
from stretto.chat.results import Answer, AnswerPiece, piece_of
from stretto.config import Config, request_options
from stretto.keywords import ChatKeywords, GenerateKeywords, ModelKeywords
from stretto.loading import ModelName, load_any
from stretto.runtime.embedder import Embedder, not_a_reranker
from stretto.runtime.encoder import Encoder
from stretto.runtime.model import Model
from stretto.runtime.packing import Vectors
from stretto.store.resolve import tokenizer_keys
from stretto.text.encoder_inputs import EncoderInput
from stretto.text.tokenizer import Tokenizer
from stretto.text.wordpieces import PieceTokenizer, open_tokenizer

log = logging.getLogger(__name__)

Messages = Sequence[Mapping[str, Any]]
Prompt = Messages | str | Iterable[int]  # messages, raw text or token ids


def load_tokenizer(model: ModelName) -> Tokenizer | PieceTokenizer:
    """The model's tokenizer, with `encode` and `decode`. No weights are read."""
    return open_tokenizer(tokenizer_keys(model))


def _text_list(texts: str | Iterable[str], field: str) -> list[str]:
    if isinstance(texts, str):
        return [texts]
    if not isinstance(texts, Iterable):
        raise InputError(f"{field} must be a list of strings, not {type(texts).__name__}", field)
    return list(texts)


def _wait_for(embedder: Embedder, inputs: Sequence[EncoderInput]) -> Vectors:
    """An interrupt drops the inputs that are left."""
    future = embedder.submit(inputs)
    try:
        return future.result()
    finally:
        future.cancel()


class LLM:
    """A model in memory. Calls from several threads are batched.

    Keywords are the command line's long flags, such as `threads` and `ctx_size`. Sampling flags
    among them become the defaults of each call's own options, such as `max_tokens` and `seed`.
    """

    def __init__(self, model: ModelName, **keywords: Unpack[ModelKeywords]) -> None:
        self._loaded = load_any(model, keywords)
        self._owner = self._loaded if isinstance(self._loaded, Encoder) else self._loaded.model
        log.info("%s", self._owner.plan)
        self._close = weakref.finalize(self, self._owner.close)

    @property
    def _chat(self) -> ChatModel:
        if isinstance(self._loaded, Encoder):
            raise self._loaded.refusal_to_generate(self._loaded.name)
        return self._loaded

    @property
    def _model(self) -> Model:
        return self._chat.model

    def chat(self, messages: Messages | str, **keywords: Unpack[ChatKeywords]) -> Answer:
        """The assistant's next turn. A string is one message of the user's."""
        return self._answer([self._prepare(messages, keywords, is_chat=True)])[0]

    def generate(self, prompt: str | Iterable[int], **keywords: Unpack[GenerateKeywords]) -> Answer:
        """The continuation of text or token ids, without the chat template."""
        return self._answer([self._prepare(prompt, keywords, is_chat=False)])[0]

    def batch(self, prompts: Iterable[Prompt], **keywords: Unpack[ChatKeywords]) -> list[Answer]:
        """The answers to many prompts, in their order. Each is messages, raw text or token ids."""
        return self._answer(self._prepare_all(prompts, keywords))

    def stream(
        self, prompt: Prompt, **keywords: Unpack[ChatKeywords]
    ) -> Generator[AnswerPiece, None, None]:
        """The answer to messages, raw text or token ids, piece by piece.

        Closing the iterator stops the generation.
        """
        return self._pieces(self._prepare(prompt, keywords))

    def embed(
        self, texts: str | Iterable[str], *, dimensions: int | None = None, truncate: bool = False
    ) -> NDArray[np.float32]:
        """An array of [len(texts), width] whose rows have length 1. A string counts as one text.

        `dimensions` keeps the first values of each. `truncate` cuts texts that exceed the context.
        """
        embedder = self._embedder()
        width = embedder.checked_dimensions(dimensions)
        inputs = embedder.texts(_text_list(texts, "texts"), "texts", truncate=truncate)
        return embedder.unit_vectors(_wait_for(embedder, inputs), width)

    def rerank(
        self, query: str, documents: Iterable[str], *, truncate: bool = False
    ) -> NDArray[np.float32]:
        """A reranker's raw score for each document, in their order. A higher one is better."""
        embedder = self._reranker()
        inputs = embedder.pairs(query, _text_list(documents, "documents"), truncate=truncate)
        return embedder.scores(_wait_for(embedder, inputs))

    def tokenize(self, text: str, add_special: bool = False) -> list[int]:
        """The ids of raw text. `add_special` adds the BOS and EOS that the model expects."""
        return self._owner.tokenizer.encode(text, add_special)

    def detokenize(self, ids: Iterable[int]) -> str:
        """The text of token ids, special tokens included."""
        return self._owner.tokenizer.decode(ids)

    def logits(self, ids: Iterable[int]) -> NDArray[np.float32]:
        """An array of [len(ids), vocabulary]. Each row predicts the token after its own."""
        return self._model.logits(as_list(ids))

    def close(self) -> None:
        """Free the model. Calls that are under way raise an error."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _embedder(self) -> Embedder:
        return self._owner.embedder if isinstance(self._owner, Encoder) else self._owner.embedder()

    def _reranker(self) -> Embedder:
        if not isinstance(self._owner, Encoder):
            raise not_a_reranker(self._owner.file.path.stem)
        return self._owner.embedder

    def _prepare(
        self, prompt: Any, keywords: Mapping[str, Any], is_chat: bool | None = None
    ) -> Call:
        """Without `is_chat`, the prompt's type says whether the chat template applies."""
        self._model.engine.check_process()
        prompt = as_list(prompt)
        fields = {name: value for name, value in keywords.items() if name in CALL_KEYWORDS}
        options = {name: value for name, value in keywords.items() if name not in CALL_KEYWORDS}
        is_chat = are_messages(prompt) if is_chat is None else is_chat
        return prepare_call(self._chat, prompt, fields, request_options(options), is_chat=is_chat)

    def _prepare_all(self, prompts: Iterable[Prompt], keywords: Mapping[str, Any]) -> list[Call]:
        """Every prompt is checked before the first one runs, so a mistake wastes no work."""
        if isinstance(prompts, str):
            raise InputError("prompts must be a list of prompts, not one string", "prompts")
        calls = []
        for number, prompt in enumerate(as_list(prompts)):
            try:
                calls.append(self._prepare(prompt, keywords))
            except InputError as error:
                error.args = (f"prompts[{number}]: {error}",)
                raise
        return calls

    def _new_batch(self, answers: Answers, calls: Sequence[Call]) -> Batch:
        """One request more than the slots waits, so that a slot is filled as soon as it is free."""
        return Batch(answers, calls, self._model.settings.scheduler.parallel + 1)

    def _answer(self, calls: Sequence[Call]) -> list[Answer]:
        answers = BlockingAnswers(self._model.engine, streams=False)
        batch = self._new_batch(answers, calls)
        with closing(answers), progress_bar(calls) as advance:
            batch.fill()
            for update in answers.updates():
                batch.finish(update)
                batch.fill()
                advance()
        return batch.results()

    def _pieces(self, call: Call) -> Generator[AnswerPiece, None, None]:
        # The generator holds `self`, which keeps the model open.
        with closing(BlockingAnswers(self._model.engine, streams=True)) as answers:
            answers.submit(call.choices)
            for update in answers.updates():
                yield piece_of(update, call.parsed_as)


class AsyncLLM:
    """`LLM` for asyncio, with the same keywords and methods. Nothing blocks the event loop.

    The model is loaded by `async with`, or else by the first call. Concurrent calls are batched,
    and cancelling a task stops its generation.
    """

    def __init__(self, model: ModelName, **keywords: Unpack[ModelKeywords]) -> None:
        Config.from_keywords(keywords)  # A wrong keyword is reported here, where it was written.
        self._load = partial(LLM, model, **keywords)
        self._loading: asyncio.Future[LLM] | None = None
        self._is_closed = False

    async def chat(self, messages: Messages | str, **keywords: Unpack[ChatKeywords]) -> Answer:
        """The assistant's next turn. A string is one message of the user's."""
        llm = await self._loaded()
        call = await asyncio.to_thread(llm._prepare, messages, keywords, is_chat=True)
        return (await self._answer(llm, [call]))[0]

    async def generate(
        self, prompt: str | Iterable[int], **keywords: Unpack[GenerateKeywords]
    ) -> Answer:
        """The continuation of text or token ids, without the chat template."""
        llm = await self._loaded()
        call = await asyncio.to_thread(llm._prepare, prompt, keywords, is_chat=False)
        return (await self._answer(llm, [call]))[0]

    async def batch(
        self, prompts: Iterable[Prompt], **keywords: Unpack[ChatKeywords]
    ) -> list[Answer]:
        """The answers to many prompts, in their order. Each is messages, raw text or token ids."""
        llm = await self._loaded()
        return await self._answer(llm, await asyncio.to_thread(llm._prepare_all, prompts, keywords))

    async def stream(
        self, prompt: Prompt, **keywords: Unpack[ChatKeywords]
    ) -> AsyncGenerator[AnswerPiece, None]:
        """The answer to messages, raw text or token ids. Fast tokens share a piece.

        Closing the iterator stops the generation.
        """
        llm = await self._loaded()
        call = await asyncio.to_thread(llm._prepare, prompt, keywords)
        with closing(AsyncAnswers(llm._model.engine, streams=True)) as answers:
            await asyncio.to_thread(answers.submit, call.choices)
            async with aclosing(answers.updates()) as updates:
                async for update in updates:
                    if update:
                        yield piece_of(update, call.parsed_as)

    async def embed(
        self, texts: str | Iterable[str], *, dimensions: int | None = None, truncate: bool = False
    ) -> NDArray[np.float32]:
        """An array of [len(texts), width] whose rows have length 1. A string counts as one text."""
        embedder = (await self._loaded())._embedder()
        width = embedder.checked_dimensions(dimensions)
        listed = _text_list(texts, "texts")
        inputs = await asyncio.to_thread(embedder.texts, listed, "texts", truncate=truncate)
        return embedder.unit_vectors(await asyncio.wrap_future(embedder.submit(inputs)), width)

    async def rerank(
        self, query: str, documents: Iterable[str], *, truncate: bool = False
    ) -> NDArray[np.float32]:
        """A reranker's raw score for each document, in their order. A higher one is better."""
        embedder = (await self._loaded())._reranker()
        listed = _text_list(documents, "documents")
        inputs = await asyncio.to_thread(embedder.pairs, query, listed, truncate=truncate)
        return embedder.scores(await asyncio.wrap_future(embedder.submit(inputs)))

    async def tokenize(self, text: str, add_special: bool = False) -> list[int]:
        """The ids of raw text. `add_special` adds the BOS and EOS that the model expects."""
        return await asyncio.to_thread((await self._loaded()).tokenize, text, add_special)

    async def detokenize(self, ids: Iterable[int]) -> str:
        """The text of token ids, special tokens included."""
        return await asyncio.to_thread((await self._loaded()).detokenize, ids)

    async def logits(self, ids: Iterable[int]) -> NDArray[np.float32]:
        """An array of [len(ids), vocabulary]. Each row predicts the token after its own."""
        return await asyncio.to_thread((await self._loaded()).logits, ids)

    async def close(self) -> None:
        """Free the model. Calls that are under way raise an error."""
        self._is_closed = True
        if self._loading:
            await asyncio.wait([self._loading])
            if not self._loading.exception():
                await asyncio.to_thread(self._loading.result().close)

    async def __aenter__(self) -> Self:
        await self._loaded()
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def _loaded(self) -> LLM:
        if self._is_closed:
            raise BusyError("the model has been closed")
        if self._loading is None:
            self._loading = asyncio.get_running_loop().run_in_executor(None, self._load)
        if self._loading.done():  # perhaps on an earlier event loop
            return self._loading.result()
        return await asyncio.shield(self._loading)  # Other calls may be waiting for it too.

    @staticmethod
    async def _answer(llm: LLM, calls: Sequence[Call]) -> list[Answer]:
        answers = AsyncAnswers(llm._model.engine, streams=False)
        batch = llm._new_batch(answers, calls)
        with closing(answers), progress_bar(calls) as advance:
            await asyncio.to_thread(batch.fill)
            async with aclosing(answers.updates()) as updates:
                async for update in updates:
                    if update:
                        batch.finish(update)
                        await asyncio.to_thread(batch.fill)
                        advance()
        return batch.results()

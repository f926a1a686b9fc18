"""A loaded model: its plan, tokenizer and template, wired to a program and an engine."""

import atexit
from collections.abc import Generator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stretto.backends.cpu.program import CpuProgram
from stretto.base.errors import ContextError, InputError, ModelError
from stretto.base.settings import Options, Settings
from stretto.engine.generation import Shared, Totals
from stretto.engine.loop import Engine
from stretto.engine.plan import Plan, approve, make_plan
from stretto.engine.prefixes import Prefixes
from stretto.engine.request import Piece, Request
from stretto.engine.scheduler import RECORDS_EACH
from stretto.engine.steering import Guidance
from stretto.formats.metadata import Metadata
from stretto.formats.model_file import open_model
from stretto.graph.ops import Rows
from stretto.graph.step import STATE, Window
from stretto.memory.pool import PagePool
from stretto.text.chat import ChatFormat
from stretto.text.grammar import Grammars
from stretto.text.reply import Kind, Reply
from stretto.text.template import ChatTemplate
from stretto.text.tokenizer import Tokenizer

DEFAULT_CACHE_BYTES = 4 << 30  # of idle prefixes, where the context has that much to spare

_RECOMMENDED = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repeat_penalty",
}


def recommended_options(metadata: Metadata) -> Options:
    """The defaults, with the sampling that the model's makers recommend where it is valid."""
    options = Options()
    for key, name in _RECOMMENDED.items():
        with suppress(InputError):
            options = options.changed({name: metadata.get(f"general.sampling.{key}")})
    return options


def _pool(window: Window, plan: Plan, settings: Settings) -> PagePool:
    most_idle = DEFAULT_CACHE_BYTES // plan.footprint.page_bytes[window]
    if settings.cache_ram >= 0:
        most_idle = (settings.cache_ram << 20) // plan.footprint.page_bytes[window]
    if window is not None and not settings.ctx_checkpoints:
        most_idle = 0
    if window == STATE:
        most_idle = min(most_idle, RECORDS_EACH * settings.ctx_checkpoints)
    slots = settings.prefix_cache_slots
    return PagePool(plan.limits.pages[window], most_idle, None if slots < 0 else slots)


class Model:
    def __init__(self, path: Path, settings: Settings, defaults: Mapping[str, Any]) -> None:
        self.file, self.settings = open_model(path), settings
        self.plan = plan = make_plan(self.file, settings)
        approve(plan, self.file, settings)
        self.defaults = recommended_options(self.file.metadata).changed(defaults)
        self.tokenizer = Tokenizer(self.file.metadata, plan.graph.vocabulary)
        if self.tokenizer.size > plan.graph.vocabulary:
            raise ModelError(
                f"{path} has {self.tokenizer.size} tokens but {plan.graph.vocabulary} embeddings"
            )
        self.template = ChatTemplate(self.tokenizer.vocabulary)
        self.chat, self.grammars = ChatFormat(self.template), Grammars(self.tokenizer)
        disk = Prefixes.open_disk(self.file, plan, settings)
        try:
            self.program = program = CpuProgram(
                plan.graph, plan.limits, plan.target, plan.threads, plan.residency
            )
        except MemoryError as error:
            raise ModelError(f"{path.name} does not fit in memory: {error}") from error
        pools = {window: _pool(window, plan, settings) for window in plan.limits.pages}
        keeps_prompts = settings.cache_ram and settings.prefix_cache_slots
        prefixes = Prefixes(
            program.pages, pools, settings.prefill_cache_slots if keeps_prompts else 0, disk
        )
        shared = Shared(self.tokenizer, plan.limits.context, prefixes, Totals())
        self.engine = Engine(program, plan.limits, pools, shared, settings)
        atexit.register(self.close)  # before the interpreter unloads the kernels

    def prompt(self, prompt: str | Sequence[int]) -> Sequence[int]:
        if not isinstance(prompt, str):
            return prompt
        context = self.plan.limits.context
        if (
            least := len(prompt) // self.tokenizer.vocabulary.longest
        ) > context:  # so skip the work
            raise ContextError(f"{len(prompt)} characters", least, context)
        return self.tokenizer.encode_prompt(prompt)

    def chat_request(self, messages: Sequence[Mapping[str, Any]], options: Options) -> Request:
        prompt, markers = self.prompt("".join(self.chat.render(messages))), self.chat.markers
        shown = self.tokenizer.controls_in(markers.spelled if markers.answer else ())
        return Request(prompt, options, Guidance(shown))

    def stream(self, request: Request, *, only_last: bool = False) -> Generator[Piece, None, None]:
        """The engine's pieces. Of a chat model that writes in channels, the text is its answer."""
        reply = Reply(self.chat.markers) if request.guidance.shown else None
        with closing(self.engine.stream(request, only_last=only_last and not reply)) as pieces:
            for piece in pieces:
                if reply:
                    deltas = reply.feed(piece.text, last=bool(done := piece.completion))
                    text = "".join(delta.text for delta in deltas if delta.kind is Kind.TEXT)
                    piece = replace(
                        piece, text=text, completion=done and replace(done, text=reply.text)
                    )
                yield piece

    def logits(self, ids: Sequence[int], first: int = 0) -> NDArray[np.float32]:
        """For each position from `first` on, the prediction of the token after it."""
        options = Options(max_tokens=0, temperature=0)
        self.engine.check(Request(ids, options))
        result = np.empty((len(ids) - first, self.tokenizer.size), np.float32)

        def keep(position: int, row: Mapping[str, Rows]) -> None:
            if position >= first:
                result[position - first] = row["logits"]

        self.engine.complete(Request(ids, options, on_row=keep))
        return result

    def close(self) -> None:
        atexit.unregister(self.close)
        self.engine.close()

"""Printing an answer while it streams: as Markdown on a terminal, and unchanged into a pipe."""

import os
import re
import sys
from contextlib import closing, suppress
from typing import Protocol, TextIO

import click

from stretto.chat.answers import BlockingAnswers
from stretto.chat.prepared import Prepared
from stretto.chat.results import Answer, piece_of
from stretto.cli.terminal.session import Message, Session

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # characters that a terminal would obey


def harmless(text: str) -> str:
    return _CONTROL.sub("", text)


def note(text: str) -> None:
    """Say something that is no part of an answer."""
    click.secho(harmless(text), dim=True, err=True)


class View(Protocol):
    """Shows one text, which arrives in pieces."""

    def add(self, piece: str) -> None: ...

    def close(self) -> None: ...


class _PlainView:
    def __init__(self, stream: TextIO, *, is_dim: bool) -> None:
        self._stream = stream
        self._is_dim = is_dim

    def add(self, piece: str) -> None:
        if self._stream.isatty():
            piece = click.style(harmless(piece), dim=True) if self._is_dim else harmless(piece)
        print(piece, end="", file=self._stream, flush=True)

    def close(self) -> None:
        print(file=self._stream, flush=True)


class Printer:
    """Prints one answer. Its reasoning goes to stderr, and its text to stdout."""

    def __init__(self, *, is_markdown: bool) -> None:
        self._is_markdown = is_markdown and os.environ.get("TERM") not in ("dumb", "unknown")
        self._reasoning: View | None = None
        # It is made now, so that its imports overlap with the prefill.
        self._text = self._view(sys.stdout, is_dim=False)
        self._has_text = False

    def add(self, reasoning: str, text: str) -> None:
        if reasoning:
            if self._reasoning is None:
                self._begin_reasoning()
            assert self._reasoning is not None
            self._reasoning.add(reasoning)
        if text:
            self._end_reasoning()
            self._text.add(text)
            self._has_text = True

    def close(self) -> None:
        self._end_reasoning()
        self._text.close()

    def _begin_reasoning(self) -> None:
        if self._has_text and sys.stdout.isatty():  # Only one view may draw at a time.
            self._text.close()
            self._text = self._view(sys.stdout, is_dim=False)
            self._has_text = False
        if sys.stderr.isatty():
            note("Thinking...")
        self._reasoning = self._view(sys.stderr, is_dim=True)

    def _end_reasoning(self) -> None:
        if self._reasoning is not None:
            self._reasoning.close()
            self._reasoning = None
            note("...done thinking.\n" if sys.stderr.isatty() else "")

    def _view(self, stream: TextIO, *, is_dim: bool) -> View:
        if not (self._is_markdown and stream.isatty()):
            return _PlainView(stream, is_dim=is_dim)
        from stretto.cli.terminal.live import MarkdownView

        return MarkdownView(stream, is_dim=is_dim)


def print_answer(
    session: Session, prepared: Prepared, *, is_markdown: bool
) -> tuple[Message, Answer | None]:
    """Generate and print an answer. Returns its message, and the answer unless it was stopped."""
    model = session.chat.model
    texts = []
    done = None
    answers = BlockingAnswers(model.engine, streams=True)
    with suppress(KeyboardInterrupt), closing(answers):
        answers.submit([prepared])
        with closing(Printer(is_markdown=is_markdown)) as printer:
            for update in answers.updates():
                piece = piece_of(update, None)
                done = piece.completion
                texts.append(piece.text)
                printer.add(piece.reasoning, piece.text)
    if done is None:
        note("stopped")
        return {"role": "assistant", "content": "".join(texts)}, None
    note(_summary(done, model.plan.limits.context))
    return done.message, done


def fills_context(done: Answer, context: int) -> bool:
    return done.finish_reason == "length" and done.usage.total_tokens >= context


def _summary(done: Answer, context: int) -> str:
    timings = done.timings
    cached = f" ({timings.cache_n} more cached)" if timings.cache_n else ""
    summary = (
        f"prefill: {timings.prompt_n} tokens{cached} at {timings.prompt_per_second:.0f} tok/s, "
        f"decode: {timings.predicted_n} tokens at {timings.predicted_per_second:.1f} tok/s"
    )
    if timings.draft_n:
        summary += f", {timings.draft_n_accepted} of {timings.draft_n} drafts accepted"
    if fills_context(done, context):
        summary += f"; the context of {context} tokens is full"
    return summary

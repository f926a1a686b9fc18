"""`stretto run`: one answer, or a chat in the terminal."""

import logging
import re
import sys
from collections.abc import Sequence
from contextlib import closing, suppress
from typing import TYPE_CHECKING, Any

import click

from stretto.base.errors import InputError
from stretto.base.files import decode_text
from stretto.cli.flags import engine_flags, model_flag, sampling_flags

if TYPE_CHECKING:
    from stretto.engine.request import Completion, Request
    from stretto.runtime.model import Model

log = logging.getLogger(__name__)

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # which a terminal would obey
_HELP = "Ctrl-C stops an answer, /clear starts again, /exit leaves. A final \\ continues a line."


@click.command()
@click.argument("model", required=False)
@click.argument("prompt", required=False)
@model_flag
@click.option("-p", "--prompt", "flagged", metavar="TEXT", help="In place of the argument.")
@click.option("-sys", "--system-prompt", "system", metavar="TEXT", help="A system message.")
@click.option("--raw", is_flag=True, help="Continue the text, without the chat template.")
@sampling_flags
@engine_flags
def run(
    model: str | None,
    prompt: str | None,
    named: str | None,
    flagged: str | None,
    system: str | None,
    raw: bool,
    **keywords: Any,
) -> None:
    """Answer PROMPT and piped input, or chat in the terminal."""
    from stretto.api import load_model
    from stretto.store.resolve import could_be_model

    words = [word for word in (model, prompt) if word is not None]
    if named is None and words and (len(words) == 2 or could_be_model(words[0])):
        named = words.pop(0)
    words += [] if flagged is None else [flagged]
    if len(words) > 1 or (raw and system):
        raise click.UsageError("give one prompt, in quotes, and no system prompt with --raw")
    is_chat = not words and sys.stdin is not None and sys.stdin.isatty()
    if not is_chat:
        words += filter(None, [_piped()])
        if not words:
            raise InputError("there is no prompt: give one as an argument, or pipe it in")
    if named is None:
        log.info("no model was named: using %s", DEFAULT_MODEL)
    opening = [{"role": "system", "content": system}] if system else []
    with closing(load_model(DEFAULT_MODEL if named is None else named, keywords)) as loaded:
        if is_chat:
            _chat(loaded, opening, raw)
            return
        request = _request(loaded, [*opening, {"role": "user", "content": "\n\n".join(words)}], raw)
        _note(str(loaded.plan))
        if _answer(loaded, request)[1]:
            raise click.Abort


def _piped() -> str:
    if sys.stdin is None or sys.stdin.isatty():
        return ""
    return decode_text(sys.stdin.buffer.read(), "the piped input")


def _chat(model: "Model", opening: list[dict[str, str]], raw: bool) -> None:
    with suppress(ImportError):
        import readline  # noqa: F401 (importing it gives `input` editing and history)
    _note(f"{model.plan}\n{_HELP}")
    messages = list(opening)
    while (line := _read_turn()) not in (None, "/exit", "/quit", "/bye"):
        if line == "/clear":
            messages = list(opening)
        elif line == "/help":
            _note(_HELP)
        elif line:
            turn = [*messages, {"role": "user", "content": line}]
            try:
                answer, _ = _answer(model, _request(model, turn, raw))
                messages = [*turn, {"role": "assistant", "content": answer}]
            except InputError as error:
                _note(f"{error}, or type /clear")


def _read_turn() -> str | None:
    lines: list[str] = []
    try:
        while not lines or lines[-1].endswith("\\"):
            if not sys.stdout.isatty():
                click.echo("> ", nl=False, err=True)
            lines.append(input(("  " if lines else "> ") if sys.stdout.isatty() else ""))
    except (EOFError, KeyboardInterrupt) as leaving:
        click.echo(err=True)
        return None if isinstance(leaving, EOFError) else ""
    return "\n".join(line.removesuffix("\\") for line in lines).strip()


def _request(model: "Model", messages: Sequence[dict[str, str]], raw: bool) -> "Request":
    from stretto.engine.request import Request

    if raw:
        text = "".join(message["content"] for message in messages)
        request = Request(model.prompt(text), model.defaults)
    else:
        request = model.chat_request(messages, model.defaults)
    model.engine.check(request)
    return request


def _answer(model: "Model", request: "Request") -> tuple[str, bool]:
    """Print the answer as it comes. Returns its text, and whether it was interrupted."""
    text, done, is_terminal = "", None, sys.stdout.isatty()
    with suppress(KeyboardInterrupt), closing(model.stream(request)) as pieces:
        for piece in pieces:
            text, done = text + piece.text, piece.completion
            print(_CONTROL.sub("", piece.text) if is_terminal else piece.text, end="", flush=True)
    print(flush=True)
    _note(_summary(done, model.plan.limits.context) if done else "stopped")
    return text, done is None


def _summary(done: "Completion", context: int) -> str:
    t = done.timings
    cached = f" ({t.cache_n} more cached)" if t.cache_n else ""
    is_full = done.finish_reason == "length" and done.usage.total_tokens >= context
    return (
        f"read {t.prompt_n} tokens{cached} at {t.prompt_per_second:.0f} tok/s, "
        f"wrote {t.predicted_n} at {t.predicted_per_second:.1f} tok/s"
        + (f", {t.draft_n_accepted} of {t.draft_n} drafts accepted" if t.draft_n else "")
        + (f"; the context of {context} tokens is full" if is_full else "")
    )


def _note(text: str) -> None:
    click.secho(text, dim=True, err=True)

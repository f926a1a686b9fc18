"""`stretto run`: one answer, or a chat in the terminal."""

import logging
import re
import sys
from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from stretto.base.errors import ContextError, InputError, StrettoError
from stretto.base.files import decode_text
from stretto.cli.flags import chat_flags, engine_flags, model_flag, sampling_flags
from stretto.cli.sections import SectionedCommand
from stretto.cli.starting import collector_paused

if TYPE_CHECKING:
    from stretto.chat.chat_model import ChatModel
    from stretto.chat.prepared import Prepared
    from stretto.chat.results import Answer

log = logging.getLogger(__name__)

Message = dict[str, Any]

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # characters that a terminal would obey
_HELP = "Ctrl-C stops an answer, /clear starts again, /exit leaves. A final \\ continues a line."


@click.command(cls=SectionedCommand)
@click.argument("model", required=False)
@click.argument("prompt", required=False)
@model_flag
@click.option("-p", "--prompt", "flagged", metavar="TEXT", help="The prompt, given as a flag.")
@click.option(
    "-sys", "--system-prompt", "system", metavar="TEXT", help="Begin with this system message."
)
@click.option("--raw", is_flag=True, help="Continue the text, without the chat template.")
@click.option(
    "-j",
    "--json-schema",
    metavar="FILE",
    help="Make the answer follow this JSON schema, given as a file or as JSON text.",
)
@chat_flags
@sampling_flags
@engine_flags
def run(
    model: str | None,
    prompt: str | None,
    named: str | None,
    flagged: str | None,
    system: str | None,
    raw: bool,
    json_schema: str | None,
    **keywords: Any,
) -> None:
    """Answer PROMPT and piped input, or chat in the terminal.

    Only the answer goes to stdout. The model's reasoning goes to stderr.
    """
    with collector_paused():
        from stretto.loading import load_chat_model
        from stretto.store.resolve import could_be_model

    texts = [word for word in (model, prompt) if word is not None]
    if named is None and texts and (len(texts) == 2 or could_be_model(texts[0])):
        named = texts.pop(0)
    if flagged is not None:
        texts.append(flagged)
    if len(texts) > 1 or (raw and system):
        raise click.UsageError("give one prompt, in quotes, and no system prompt with --raw")
    is_interactive = not texts and sys.stdin is not None and sys.stdin.isatty()
    if not is_interactive:
        texts += filter(None, [_piped_text()])
        if not texts:
            raise InputError("there is no prompt: give one as an argument, or pipe it in")
    fields = {"json_schema": _read_schema(json_schema)} if json_schema else {}
    if named is None:
        log.info("no model was named: using %s", DEFAULT_MODEL)
        named = DEFAULT_MODEL
    opening = [{"role": "system", "content": system}] if system else []
    with collector_paused():
        chat = load_chat_model(named, keywords)
    with closing(chat.model):
        if is_interactive:
            _converse(chat, opening, fields, raw=raw)
            return
        question = {"role": "user", "content": "\n\n".join(texts)}
        call = _prepare(chat, [*opening, question], fields, raw=raw)
        _note(str(chat.model.plan))
        _, was_interrupted = _print_answer(chat, call)
        if was_interrupted:
            raise click.Abort


def _piped_text() -> str:
    if sys.stdin is None or sys.stdin.isatty():
        return ""
    data = sys.stdin.buffer.read()
    return decode_text(data, "the piped input") if data else ""


def _read_schema(given: str) -> Any:
    """The schema in a file. As in llama.cpp, the argument may also be the schema itself."""
    from stretto.base import documents

    if given.lstrip().startswith("{"):
        return documents.parse(given, "--json-schema", keeps_comments=True)
    schema = documents.read(Path(given), keeps_comments=True)
    return documents.validate(dict[str, Any], schema, given)


def _converse(
    chat: "ChatModel", opening: list[Message], fields: Mapping[str, Any], *, raw: bool
) -> None:
    with suppress(ImportError):
        import readline  # noqa: F401 (importing it gives `input` editing and history)
    if not raw:
        chat.model.chat.render([{"role": "user", "content": "."}])  # Can this model chat at all?
    _note(f"{chat.model.plan}\n{_HELP}")
    messages = list(opening)
    while (line := _read_turn()) not in (None, "/exit", "/quit", "/bye"):
        if line == "/clear":
            messages = list(opening)
        elif line == "/help":
            _note(_HELP)
        elif line:
            asked = [*messages, {"role": "user", "content": line}]
            try:
                answer, _ = _print_answer(chat, _prepare(chat, asked, fields, raw=raw))
                messages = [*asked, answer]
            except ContextError as error:
                _note(f"{error}, or type /clear")
            except StrettoError as error:
                _note(str(error))


def _read_turn() -> str | None:
    """The user's next message. It is None at the end of the input, and empty after Ctrl-C."""
    lines: list[str] = []
    try:
        while not lines or lines[-1].endswith("\\"):
            if sys.stdout.isatty():
                lines.append(input("  " if lines else "> "))
            else:  # `input` would write its prompt to stdout, among the answers.
                click.echo("> ", nl=False, err=True)
                lines.append(input())
    except (EOFError, KeyboardInterrupt) as leaving:
        click.echo(err=True)
        return None if isinstance(leaving, EOFError) else ""
    return "\n".join(line.removesuffix("\\") for line in lines).strip()


def _prepare(
    chat: "ChatModel", messages: Sequence[Message], fields: Mapping[str, Any], *, raw: bool
) -> "Prepared":
    from stretto.chat.conversation import Conversation
    from stretto.chat.grammars import Constraint

    constraint = Constraint("json_schema", fields["json_schema"], "json_schema") if fields else None
    if raw:
        prompt = "".join(message["content"] for message in messages)
        return chat.prepare_raw([prompt], {}, constraint)[0]
    prepared = chat.prepare(Conversation(messages, constraint=constraint))
    chat.model.engine.check(prepared.request)
    return prepared


def _print_answer(chat: "ChatModel", call: "Prepared") -> tuple[Message, bool]:
    """Print the answer as it comes. Returns it as a message, and whether it was interrupted."""
    from stretto.chat.answers import BlockingAnswers
    from stretto.chat.results import piece_of

    texts = []
    done = None
    is_reasoning = False
    answers = BlockingAnswers(chat.model.engine, streams=True)
    with suppress(KeyboardInterrupt), closing(answers):
        answers.submit([call])
        for update in answers.updates():
            piece = piece_of(update, None)
            done = piece.completion
            if piece.reasoning:
                click.secho(_CONTROL.sub("", piece.reasoning), dim=True, err=True, nl=False)
                is_reasoning = True
            if is_reasoning and (piece.text or done):
                click.echo("\n", err=True)
                is_reasoning = False
            texts.append(piece.text)
            shown = _CONTROL.sub("", piece.text) if sys.stdout.isatty() else piece.text
            print(shown, end="", flush=True)
    print(flush=True)
    if done is None:
        _note("stopped")
        return {"role": "assistant", "content": "".join(texts)}, True
    _note(_summary(done, chat.model.plan.limits.context))
    return done.message, False


def _summary(done: "Answer", context: int) -> str:
    timings = done.timings
    cached = f" ({timings.cache_n} more cached)" if timings.cache_n else ""
    summary = (
        f"prefill: {timings.prompt_n} tokens{cached} at {timings.prompt_per_second:.0f} tok/s, "
        f"decode: {timings.predicted_n} tokens at {timings.predicted_per_second:.1f} tok/s"
    )
    if timings.draft_n:
        summary += f", {timings.draft_n_accepted} of {timings.draft_n} drafts accepted"
    if done.finish_reason == "length" and done.usage.total_tokens >= context:
        summary += f"; the context of {context} tokens is full"
    return summary


def _note(text: str) -> None:
    click.secho(text, dim=True, err=True)

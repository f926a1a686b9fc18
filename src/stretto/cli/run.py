"""`stretto run`: one answer, or a chat in the terminal."""

import logging
import sys
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import click

from stretto.base.errors import InputError
from stretto.base.files import decode_text
from stretto.cli.flags import EXISTING_FILE, chat_flags, engine_flags, model_flag, sampling_flags
from stretto.cli.sections import SectionedCommand
from stretto.cli.starting import collector_paused

log = logging.getLogger(__name__)

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"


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
@click.option(
    "--image",
    "images",
    type=EXISTING_FILE,
    multiple=True,
    metavar="FILE",
    help="Show the model this picture with the first message. The flag may be repeated.",
)
@click.option(
    "--no-markdown", is_flag=True, help="Print answers on a terminal as they are written."
)
@click.option("--no-history", is_flag=True, help="Neither read nor write the chat's history file.")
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
    images: tuple[Path, ...],
    no_markdown: bool,
    no_history: bool,
    **keywords: Any,
) -> None:
    """Answer PROMPT and piped input, or chat in the terminal.

    Only the answer goes to stdout. The model's reasoning goes to stderr.
    """
    with collector_paused():
        from stretto.cli.terminal.printing import note, print_answer
        from stretto.cli.terminal.session import Session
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
    schema = _read_schema(json_schema) if json_schema else None
    if named is None:
        log.info("no model was named: using %s", DEFAULT_MODEL)
        named = DEFAULT_MODEL
    is_markdown = not (no_markdown or raw or json_schema)
    session = Session(named, keywords, system=system or "", is_raw=raw, schema=schema)
    with closing(session):
        if images:
            session.attach(images)  # A damaged picture is reported before the model is loaded.
            session.check_can_see()
        if is_interactive:
            from stretto.cli.terminal.chat import converse

            converse(session, is_markdown=is_markdown, keeps_history=not no_history)
            return
        prepared = session.prepare([session.question("\n\n".join(texts))])
        note(str(session.chat.model.plan))
        _, answer = print_answer(session, prepared, is_markdown=is_markdown)
        if answer is None:
            raise click.Abort
    if sys.stdout.isatty():  # A script never waits for it.
        from stretto.cli.tune import cpu_target_in, tune_once

        with suppress(KeyboardInterrupt):
            tune_once(cpu_target_in(keywords))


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

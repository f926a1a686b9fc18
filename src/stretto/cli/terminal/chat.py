"""The chat in a terminal: a loop that reads a message or a command, and answers it."""

import sys
import threading
from contextlib import suppress

import click
from prompt_toolkit.application import create_app_session
from prompt_toolkit.history import InMemoryHistory
from prompt_toolkit.output import create_output

from stretto.base.errors import ContextError, StrettoError
from stretto.cli.terminal.commands import Commands, complete, is_command
from stretto.cli.terminal.editor import Editor
from stretto.cli.terminal.history import History, history_path
from stretto.cli.terminal.printing import harmless, note
from stretto.cli.terminal.session import Session
from stretto.cli.tune import cpu_target_in, tuning_when_idle


def converse(session: Session, *, is_markdown: bool, keeps_history: bool) -> None:
    """Chat until the user leaves. If stdout is a pipe, it gets the answers and nothing else."""
    session.check_can_chat(session.chat)
    note(f"{session.chat.model.plan}\nType a message, or /help. Ctrl-D leaves.")
    commands = Commands(session, is_markdown=is_markdown)
    screen = sys.stdout if sys.stdout.isatty() else sys.stderr
    is_answering = threading.Event()
    with (
        create_app_session(output=create_output(screen)),
        tuning_when_idle(cpu_target_in(session.keywords), is_answering.is_set),
    ):
        history = History(history_path()) if keeps_history else InMemoryHistory()
        editor = Editor(history, is_command, complete)
        while not commands.has_ended:
            with suppress(KeyboardInterrupt):  # Ctrl-C may come again while it is being handled.
                is_answering.clear()
                try:
                    line = editor.read()
                except EOFError:
                    return
                except KeyboardInterrupt:
                    note("Ctrl-D or /exit leaves.")
                    continue
                is_answering.set()
                with editor.waiting():
                    _obey(commands, session, line)


def _obey(commands: Commands, session: Session, line: str) -> None:
    """No mistake ends the chat, which would lose its conversation."""
    try:
        commands.obey(line)
    except KeyboardInterrupt:
        note("stopped")
    except ContextError as error:
        _complain(str(error))
        if session.messages:
            note("/trim drops the oldest turns, and /retry then sends the message again.")
    except BrokenPipeError:
        raise
    except (StrettoError, OSError) as error:
        _complain(str(error))


def _complain(message: str) -> None:
    click.secho(harmless(message), fg="red", err=True)

"""The chat in a terminal: a loop that reads a message or a command, and answers it."""

import sys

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


def converse(session: Session, *, is_markdown: bool, keeps_history: bool) -> None:
    """Chat until the user leaves. If stdout is a pipe, it gets the answers and nothing else."""
    session.check_can_chat(session.chat)
    note(f"{session.chat.model.plan}\nType a message, or /help. Ctrl-D leaves.")
    commands = Commands(session, is_markdown=is_markdown)
    with create_app_session(
        output=create_output(sys.stdout if sys.stdout.isatty() else sys.stderr)
    ):
        history = History(history_path()) if keeps_history else InMemoryHistory()
        editor = Editor(history, is_command, complete)
        while not commands.has_ended:
            try:
                line = editor.read()
                with editor.waiting():
                    commands.obey(line)
            except EOFError:
                return
            except KeyboardInterrupt:
                note("Ctrl-D or /exit leaves.")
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

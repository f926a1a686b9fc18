"""What the chat does with a line: it runs a command such as `/save`, or else asks the model."""

import glob
import os
import re
import shlex
import sys
from collections.abc import Callable, Iterable
from contextlib import closing, suppress
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path
from typing import TYPE_CHECKING

import click

from stretto.base.errors import InputError
from stretto.cli.terminal.overrides import DEFAULT, SETTABLE, setting_named
from stretto.cli.terminal.printing import Printer, fills_context, harmless, note, print_answer
from stretto.cli.terminal.session import Message, Session, text_of
from stretto.store.resolve import resolve

if TYPE_CHECKING:
    from stretto.cli.terminal.saved import Origin

# A path such as /etc/hosts and a comment such as /* this */ are no commands.
_COMMAND = re.compile(r"/([\w?-]*)(?:\s+|$)(.*)", re.DOTALL)
_ALIASES = {"quit": "exit", "bye": "exit", "?": "help"}
_OFF = "off"  # the argument that removes the system prompt or the pictures
_FORCE = re.compile(r"^--force(?:\s+|$)|\s+--force$")  # before or after the name of a file
_KEYS = """\
Enter sends. Alt-Enter, or \\ and Enter, starts a new line. A pasted block is one message.
Up and Ctrl-R find earlier messages. Tab completes a command. Ctrl-C stops an answer.
To send a message that starts with /, put a space before it."""


def is_command(line: str) -> bool:
    return _COMMAND.fullmatch(line) is not None


class Commands:
    """Each command is a method that takes the rest of the line."""

    def __init__(self, session: Session, *, is_markdown: bool) -> None:
        self.has_ended = False
        self._session = session
        self._is_markdown = is_markdown
        self._unanswered: Message | None = None  # the last question, if it got no answer
        self._origin: Origin | None = None

    def obey(self, line: str) -> None:
        if found := _COMMAND.fullmatch(line):
            self._run(found[1].lower(), found[2].strip())
        elif line.strip():
            # The indentation of pasted code stays.
            text = line.strip("\n").rstrip() if "\n" in line.strip() else line.strip()
            question = self._session.question(text)
            self._session.pictures = []
            self._ask(question)

    def _run(self, name: str, argument: str) -> None:
        name = _ALIASES.get(name, name)
        if name not in COMMANDS:
            close = get_close_matches(name, COMMANDS, n=1)
            hint = f"did you mean /{close[0]}?" if close else "/help lists the commands"
            raise InputError(f"/{name[:40]} is not a command, and nothing was sent; {hint}")
        if argument and not COMMANDS[name].argument:
            raise InputError(f"/{name} takes nothing after it")
        COMMANDS[name].method(self, argument)

    def _ask(self, question: Message) -> None:
        self._unanswered = question
        self._answer([*self._session.messages, question])

    def _answer(self, asked: list[Message]) -> None:
        """Unless some of an answer comes, the conversation stays as it was."""
        session = self._session
        prepared = session.prepare(asked)
        message, done = print_answer(session, prepared, is_markdown=self._is_markdown)
        if done or message["content"]:
            session.messages = [*asked, message]
            self._unanswered = None
        if done and fills_context(done, session.chat.model.plan.limits.context):
            note("/trim drops the oldest turns, and /clear starts again.")
        click.echo(err=True)

    def help(self, _: str) -> None:
        for name, command in COMMANDS.items():
            _say(f"  {f'/{name} {command.argument}':24}{command.help}")
        _say(f"\n{_KEYS}")

    def system(self, text: str) -> None:
        session = self._session
        if session.is_raw:
            raise InputError("a system prompt needs the chat template, which --raw leaves out")
        if text:
            session.system = "" if text == _OFF else text
        default = session.chat.model.preset.system
        if session.system or default:
            _say(f"The system prompt is: {session.system or default}")
        else:
            _say("There is no system prompt, unless the chat template has its own.")

    def set(self, argument: str) -> None:
        session = self._session
        argument = argument.removeprefix("parameter ")  # as Ollama spells the command
        word, *rest = re.split(r"\s*=\s*|\s+", argument, maxsplit=1)
        if not word:
            for name in SETTABLE:
                _say(f"  {name:24}{self._shown(name)}")
            _say(f"\nChange one as in /set temperature 0.2. The value {DEFAULT} undoes that.")
            return
        name = setting_named(word).name
        if rest:
            if session.is_raw and name.startswith("reasoning"):
                raise InputError("reasoning needs the chat template, which --raw leaves out")
            overrides = session.overrides.changed(name, rest[0])
            session.chat.defaults.changed(overrides.options())  # They must agree with each other.
            session.overrides = overrides
        _say(f"{name} is {self._shown(name)}")

    def _shown(self, name: str) -> str:
        session = self._session
        if name in session.overrides.typed:
            return session.overrides.typed[name]
        default = session.keywords.get(name) or SETTABLE[name].default
        value = getattr(session.chat.defaults, name, default)
        if isinstance(value, bool):
            return "on" if value else "off"
        if isinstance(value, str | int | float):
            return str(value)
        if name == "logit_bias":
            return " ".join(f"{token}{bias:+g}" for token, bias in value.items()) or "not set"
        return " ".join(map(repr, value or ())) or "not set"

    def model(self, name: str) -> None:
        session = self._session
        if not name:
            _say(f"The model is {session.name}.")
            if names := _model_names():
                _say("These are on this machine:\n" + "\n".join(f"  {each}" for each in names))
            return
        name = _as_typed(name)
        # A misspelt name is found out while the present model is still loaded.
        resolve(name, offline=bool(session.keywords.get("offline")))
        session.switch_to(name)
        note(str(session.chat.model.plan))
        for key in session.flags_left_out(name):
            note(f"--{key.replace('_', '-')} was given for another model, so it is left out")
        _say(f"The model is {name}. The conversation goes on.")

    def image(self, argument: str) -> None:
        session = self._session
        if argument == _OFF:
            session.pictures = []
        elif argument:
            session.check_can_see()
            session.attach(_paths(argument))
        count = len(session.pictures)
        if count:
            _say(f"Your next message will have {count} picture{'s' if count > 1 else ''}.")
        else:
            _say("No picture is attached. Attach one with /image FILE.")

    def retry(self, _: str) -> None:
        messages = self._session.messages
        if self._unanswered:
            self._ask(self._unanswered)
        elif len(messages) > 1 and messages[-1]["role"] == "assistant":
            self._answer(messages[:-1])
        elif messages and messages[-1]["role"] == "user":  # from a file
            self._answer(messages)
        else:
            raise InputError("there is no message to answer again")

    def trim(self, _: str) -> None:
        messages = self._session.messages
        questions = [number for number, each in enumerate(messages) if each["role"] == "user"]
        if not questions:
            raise InputError("there is no turn to drop")
        dropped = (len(questions) + 1) // 2
        self._session.messages = messages[[*questions, len(messages)][dropped] :]
        self._origin = None  # Its file has turns that the conversation no longer has.
        _say(f"The oldest {dropped} of {len(questions)} turns were dropped.")

    def clear(self, _: str) -> None:
        self._session.messages = []
        self._session.pictures = []
        self._unanswered = None
        self._origin = None
        _say("This is a new conversation.")

    def save(self, argument: str) -> None:
        from stretto.cli.terminal import saved

        name = _FORCE.sub("", argument)
        if name:
            path = Path(_as_typed(name))
        elif self._origin:
            path = self._origin.path
        else:
            raise InputError("name the file, as in /save chat.json")
        self._origin = saved.save(self._session, path, self._origin, force=name != argument)
        _say(f"The conversation was saved in {path}.")

    def load(self, name: str) -> None:
        from stretto.cli.terminal import saved

        if not name:
            raise InputError("name the file, as in /load chat.json")
        session = self._session
        self._origin, model = saved.load(session, Path(_as_typed(name)))
        self._unanswered = None
        for message in session.messages:
            self._show(message)
        _say(f"{len(session.messages)} messages were loaded.")
        if session.system:
            self.system("")
        for setting, text in session.overrides.typed.items():
            _say(f"{setting} is {text}")
        if model and model != session.name:
            _say(f"They were saved with another model. To use it: /model {model}")

    def _show(self, message: Message) -> None:
        """Show a message of a loaded conversation, but never among piped answers."""
        if message["role"] == "user":
            _say("> " + text_of(message).replace("\n", "\n  "))
        elif sys.stdout.isatty():
            with closing(Printer(is_markdown=self._is_markdown)) as printer:
                printer.add("", text_of(message))
            _say("")
        else:
            _say(f"{text_of(message)}\n")

    def exit(self, _: str) -> None:
        self.has_ended = True


@dataclass(frozen=True)
class Command:
    method: Callable[[Commands, str], None]
    argument: str
    help: str


COMMANDS = {
    "system": Command(Commands.system, "[TEXT|off]", "Show, set or remove the system prompt."),
    "set": Command(Commands.set, "[NAME [VALUE]]", "Show or change sampling and reasoning."),
    "model": Command(Commands.model, "[MODEL]", "List the models, or go on with another."),
    "image": Command(Commands.image, "[FILE...|off]", "Attach pictures to the next message."),
    "retry": Command(Commands.retry, "", "Answer the last message again."),
    "save": Command(Commands.save, "[--force] [FILE]", "Save the conversation."),
    "load": Command(Commands.load, "FILE", "Go on with a saved conversation."),
    "trim": Command(Commands.trim, "", "Drop the older half of the turns."),
    "clear": Command(Commands.clear, "", "Start a new conversation."),
    "help": Command(Commands.help, "", "Show this help."),
    "exit": Command(Commands.exit, "", "Leave. Ctrl-D does too."),
}


def complete(typed: str) -> tuple[int, Iterable[str]]:
    """The length of the word at the end of a command, and the words that it may begin."""
    name, space, word = typed.partition(" ")
    words: list[str] = []
    if not space:
        word = typed
        words = [f"/{each}" for each in COMMANDS]
    elif name == "/set":
        words = list(SETTABLE)
    elif name in ("/model", "/image", "/save", "/load"):
        words = _files_like(word) + (_model_names() if name == "/model" else [])
    return len(word), [each for each in words if each.startswith(word)]


def _files_like(start: str) -> list[str]:
    whole = os.path.expanduser(start)  # noqa: PTH111 (pathlib would drop a final slash)
    found = sorted(glob.glob(f"{glob.escape(whole)}*"))  # noqa: PTH207
    return [start + each[len(whole) :] + (os.sep if Path(each).is_dir() else "") for each in found]


def _model_names() -> list[str]:
    from stretto.store.listing import all_models

    return [each.name for each in all_models()]


def _words(text: str) -> list[str]:
    """Split a text as a shell does. A terminal quotes the name of a file that is dropped on it."""
    with suppress(ValueError):
        if os.name == "nt":
            return [word.strip('"') for word in shlex.split(text, posix=False)]
        return shlex.split(text)
    return [text]


def _as_typed(text: str) -> str:
    """The one name that a text gives, which may have spaces with or without quotes."""
    if "\n" in text or "\0" in text:
        raise InputError("a name must be one line of text")
    words = _words(text)
    return os.path.expanduser(words[0] if len(words) == 1 else text)  # noqa: PTH111


def _paths(text: str) -> list[Path]:
    """The one file that the whole text names, or else a file for each of its words."""
    if os.path.exists(whole := _as_typed(text)):  # noqa: PTH110 (pathlib raises for some texts)
        return [Path(whole)]
    return [Path(os.path.expanduser(word)) for word in _words(text)]  # noqa: PTH111


def _say(text: str) -> None:
    click.echo(harmless(text), err=True)

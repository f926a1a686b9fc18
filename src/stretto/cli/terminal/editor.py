"""Reading the user's messages: editing, history, completion and pasted text."""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from prompt_toolkit import PromptSession
from prompt_toolkit.application import get_app, get_app_session
from prompt_toolkit.completion import CompleteEvent, Completer, Completion
from prompt_toolkit.document import Document
from prompt_toolkit.filters import Condition, is_searching
from prompt_toolkit.history import History
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.keys import Keys
from prompt_toolkit.shortcuts import CompleteStyle
from prompt_toolkit.utils import is_dumb_terminal

from stretto.text.unicode import well_formed

_LOCAL_MODES = 3  # their place among the attributes of termios

# From the text before the cursor to the length of the word there, and what may replace that word.
Complete = Callable[[str], tuple[int, Iterable[str]]]


class _Completer(Completer):
    def __init__(self, complete: Complete) -> None:
        self._complete = complete

    def get_completions(self, document: Document, event: CompleteEvent) -> Iterator[Completion]:
        length, words = self._complete(document.text_before_cursor)
        return (Completion(word, -length) for word in words)


def _is_more_waiting(event: KeyPressEvent) -> bool:
    """Whether more keys came with this one. No one types so fast, so the text is being pasted.

    Most terminals mark a paste, and prompt_toolkit then inserts it whole. This covers the others,
    and what was pasted while the model was loading.
    """
    processor = event.app.key_processor
    processor.feed_multiple(event.app.input.read_keys())
    waiting = processor.input_queue
    if event.data == "\r" and waiting and waiting[0].data == "\n":  # Windows's end of a line
        waiting.popleft()
    return any(press.key not in (Keys.CPRResponse, Keys.ControlD) for press in waiting)


def _key_bindings(is_command: Callable[[str], bool]) -> KeyBindings:
    keys = KeyBindings()

    @keys.add("enter", filter=~is_searching)
    def send(event: KeyPressEvent) -> None:
        buffer = event.current_buffer
        if _is_more_waiting(event) and not is_command(buffer.text):
            buffer.insert_text("\n")
        elif buffer.document.is_cursor_at_the_end and buffer.text.endswith("\\"):
            buffer.delete_before_cursor()
            buffer.insert_text("\n")
        else:
            buffer.validate_and_handle()

    @keys.add("escape", "enter")
    def new_line(event: KeyPressEvent) -> None:
        event.current_buffer.insert_text("\n")

    @keys.add("tab", filter=~Condition(lambda: is_command(get_app().current_buffer.text)))
    def tab(event: KeyPressEvent) -> None:
        event.current_buffer.insert_text("\t")

    return keys


class Editor:
    """The prompt at which the user types. It draws on the output of prompt_toolkit's session."""

    def __init__(
        self, history: History, is_command: Callable[[str], bool], complete: Complete
    ) -> None:
        self._session: PromptSession[str] = PromptSession(
            multiline=True,
            prompt_continuation="  ",
            history=history,
            completer=_Completer(complete),
            complete_style=CompleteStyle.READLINE_LIKE,
            key_bindings=_key_bindings(is_command),
            enable_suspend=True,
        )

    def read(self) -> str:
        """The next message. Ctrl-C raises KeyboardInterrupt, and Ctrl-D raises EOFError."""
        return well_formed(self._session.prompt([("bold", "> ")]))

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """Keep what is typed or pasted for the next prompt, and off the answer on the screen."""
        # Windows's console echoes only while a program reads, and a dumb one knows no modes.
        if sys.platform == "win32" or is_dumb_terminal():
            yield
            return
        import termios

        output = get_app_session().output
        before = termios.tcgetattr(sys.stdin)
        quiet = list(before)
        quiet[_LOCAL_MODES] &= ~(termios.ECHO | termios.ICANON)
        try:
            termios.tcsetattr(sys.stdin, termios.TCSANOW, quiet)
            output.enable_bracketed_paste()
            output.flush()
            yield
        finally:
            termios.tcsetattr(sys.stdin, termios.TCSANOW, before)
            output.disable_bracketed_paste()
            output.flush()

"""Markdown on a terminal while it streams.

A block that no later text can change is printed for good, and so is each whole line of code. The
rest is drawn again and again below that. Lines that have scrolled away cannot be changed, so only
as much of the rest is shown as fits on the screen.
"""

import os
import time
from collections.abc import Sequence
from typing import TextIO

from rich.console import Console
from rich.control import Control
from rich.segment import ControlType
from rich.text import Text

from stretto.cli.terminal.markdown import Block, blocks_of
from stretto.cli.terminal.printing import harmless

_SECONDS_BETWEEN_FRAMES = 0.05
_REST_PER_DRAWING = 20  # Drawing takes a core from the model, so it gets a twentieth of the time.
_LONGEST_REST = 0.5  # seconds
_ERASE_ROW_ABOVE = Control((ControlType.CURSOR_UP, 1), (ControlType.ERASE_IN_LINE, 2))


class MarkdownView:
    """Shows one text, which arrives in pieces."""

    def __init__(self, stream: TextIO, *, is_dim: bool = False) -> None:
        self._stream = stream
        self._console = Console(file=stream, force_terminal=True)
        self._style = "dim" if is_dim else None
        self._text = ""  # from the start of the first block that is not wholly printed
        self._printed = 0  # lines of that block
        self._passing_rows = 0  # on the screen, which the next frame replaces
        self._next_frame = 0.0

    def add(self, piece: str) -> None:
        self._text += harmless(piece)
        if not self._next_frame:
            self._text = self._text.lstrip("\n")
        if self._text and time.monotonic() >= self._next_frame:
            started = time.thread_time()
            self._draw()
            rest = min((time.thread_time() - started) * _REST_PER_DRAWING, _LONGEST_REST)
            self._next_frame = time.monotonic() + max(rest, _SECONDS_BETWEEN_FRAMES)

    def close(self) -> None:
        self._show(_lines_of(self._blocks())[self._printed :], [])

    def _blocks(self) -> list[Block]:
        # The window may have been resized, and rich would believe an outdated COLUMNS.
        size = os.get_terminal_size(self._stream.fileno())
        if size.columns and size.lines:
            self._console.size = size
        return blocks_of(self._text, self._console)

    def _draw(self) -> None:
        source = self._text.split("\n")
        whole_lines = len(source) - 1
        blocks = self._blocks()
        # Until its first line is whole, a block may yet turn out to continue the one before it.
        begun = [block for block in blocks if block.first_line < whole_lines]
        settled = len(_lines_of(begun[:-1]))
        final = settled
        if begun and begun[-1].is_code:
            # The last of its lines is the closing fence, which the text may not have yet.
            final += min(whole_lines - begun[-1].start, len(begun[-1].lines) - 1)
        lines = _lines_of(blocks)
        new = lines[self._printed : final]
        final = max(final, self._printed)

        self._printed = final - settled
        if begun[:-1]:
            self._text = "\n".join(source[begun[-1].start :])
        self._show(new, lines[final:])

    def _show(self, final: Sequence[Text], passing: Sequence[Text]) -> None:
        """Replace the last frame's passing lines. Of the new ones, the last screenful is shown."""
        console = self._console
        height = max(1, console.height - 2)
        wrapped = (line.wrap(console, console.width, overflow="fold") for line in passing[-height:])
        rows = [row for line in wrapped for row in line][-height:]
        with console:  # It writes the frame at once, so nothing flickers.
            console.control(*[_ERASE_ROW_ABOVE] * self._passing_rows)
            self._passing_rows = len(rows)
            if final or rows:
                # The terminal wraps a long line of code, which can then be copied whole.
                console.print(Text("\n").join([*final, *rows]), style=self._style, soft_wrap=True)


def _lines_of(blocks: Sequence[Block]) -> list[Text]:
    return [line for block in blocks for line in block.lines]

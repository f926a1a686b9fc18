"""A text as a list of blocks of safe HTML, whole or while it grows."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from html import escape

import nh3
from markdown_it.token import Token

from stretto.base.pacing import Pause, never_pause
from stretto.server.markdown.budget import Budget, OverBudgetError
from stretto.server.markdown.parser import BUDGET, PARSER

MAX_CHARACTERS = 1 << 18  # A longer text is shown as it was written.
# More text can join the last block to the one before it, as when "2" becomes the item "2. b".
_OPEN_BLOCKS = 2

_HTML_TAGS = """
    a blockquote br code div em h1 h2 h3 h4 h5 h6 hr input li ol p pre s span strong table tbody td
    th thead tr ul
"""
_MATHML_TAGS = """
    math menclose mfrac mi mmultiscripts mn mo mover mpadded mphantom mprescripts mroot mrow mspace
    msqrt mstyle msub msubsup msup mtable mtd mtext mtr munder munderover
"""
_MATHML_ATTRIBUTES = """
    accent accentunder columnalign display displaystyle fence form largeop linebreak linethickness
    lspace mathvariant maxsize minsize movablelimits notation rspace scriptlevel stretchy width
"""
# The renderer escapes all text. This is a second barrier, and it drops what LaTeX can add to
# MathML, such as `href`, `style` and `class`.
_CLEANER = nh3.Cleaner(
    tags={*_HTML_TAGS.split(), *_MATHML_TAGS.split()},
    attributes={
        "*": set(),
        "a": {"href"},
        "ol": {"start"},
        "input": {"checked"},
        **{tag: {"class"} for tag in ("div", "span", "p", "li", "td", "th")},
        **{tag: set(_MATHML_ATTRIBUTES.split()) for tag in _MATHML_TAGS.split()},
    },
    set_tag_attribute_values={"a": {"target": "_blank"}},
    tag_attribute_values={"input": {"type": {"checkbox"}, "disabled": {""}}},
    url_schemes={"http", "https", "mailto"},
    url_relative="deny",
)


@dataclass(frozen=True)
class _Block:
    start: int  # its first character in the text
    source: str
    html: str


def _top_level(tokens: list[Token]) -> Iterator[list[Token]]:
    """The tokens of each block that is within no other."""
    first = 0
    for index, token in enumerate(tokens):
        if token.level == 0 and token.nesting <= 0:
            yield tokens[first : index + 1]
            first = index + 1


def _as_written(text: str) -> list[_Block]:
    return [_Block(0, text, f'<p class="plain">{escape(text)}</p>')]


def _blocks(text: str, pause: Pause, earlier: list[_Block]) -> list[_Block]:
    """Render a text. A block with the source of an `earlier` one is not rendered again."""
    if len(text) > MAX_CHARACTERS:
        return _as_written(text)
    known = {block.source: block.html for block in earlier}
    line_starts = [0, *(found.end() for found in re.finditer(r"\r\n?|\n", text)), len(text)]
    budget = Budget(pause)
    env = {BUDGET: budget}
    blocks = []
    try:
        for tokens in _top_level(PARSER.parse(text, env)):
            budget.step()
            first_line, end_line = tokens[0].map or (0, 0)
            start = line_starts[first_line]
            source = text[start : line_starts[end_line]]
            html = known.get(source)
            if html is None:
                html = _CLEANER.clean(PARSER.renderer.render(tokens, PARSER.options, env)).strip()
            blocks.append(_Block(start, source, html))
    except (OverBudgetError, RecursionError):
        return _as_written(text)
    return blocks


def render(text: str, pause: Pause = never_pause) -> list[str]:
    """The HTML of each paragraph, list, table or other top-level block of a text."""
    return [block.html for block in _blocks(text, pause, [])]


class GrowingText:
    """A text that arrives in pieces. Only its last blocks are parsed again for each piece."""

    def __init__(self) -> None:
        self._text = ""
        self._shown: list[str] = []
        self._settled: list[str] = []  # the HTML of the blocks that no later text changes
        self._open_start = 0  # where the other blocks start
        self._open: list[_Block] = []

    def add(self, piece: str, pause: Pause, *, is_last: bool = False) -> tuple[int, list[str]]:
        """Return how many blocks stay as they were, and the blocks that follow those.

        The last piece renders the whole text, since a link may be defined far from its use.
        """
        self._text += piece
        if is_last:
            blocks = render(self._text, pause)
        elif piece:
            blocks = self._with_new_end(pause)
        else:
            blocks = self._shown
        pairs = enumerate(zip(self._shown, blocks, strict=False))
        common = min(len(self._shown), len(blocks))
        kept = next((index for index, (old, new) in pairs if old != new), common)
        self._shown = blocks
        return kept, blocks[kept:]

    def _with_new_end(self, pause: Pause) -> list[str]:
        blocks = _blocks(self._text[self._open_start :], pause, self._open)
        self._open = blocks[-_OPEN_BLOCKS:]
        if len(blocks) > _OPEN_BLOCKS:
            self._settled += [block.html for block in blocks[:-_OPEN_BLOCKS]]
            self._open_start += self._open[0].start
        return self._settled + [block.html for block in self._open]

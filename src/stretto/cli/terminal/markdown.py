"""Markdown as lines of styled text. It is parsed as the chat page parses it.

rich's own `Markdown` drops HTML, joins the lines of a poem, reads `2*3*4` as emphasis and cuts off
the cells of a wide table. Here nothing that a model wrote is lost.
"""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass

from markdown_it.tree import SyntaxTreeNode
from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from stretto.base.pacing import never_pause
from stretto.cli.terminal.printing import harmless
from stretto.server.markdown.budget import Budget, OverBudgetError
from stretto.server.markdown.parser import BUDGET, new_parser

# A link's definition stays text, because the lines that use it may have been printed long ago.
_PARSER = new_parser().disable("reference")

_LISTS = ("bullet_list", "ordered_list")
_INLINE_STYLES = {
    "strong": "bold",
    "em": "italic",
    "s": "strike",
    "link": "underline",
    "code_inline": "cyan",
    "inline_maths": "magenta",
    "display_maths": "magenta",
}
_HEADING_STYLES = {"h1": "bold underline", "h2": "bold underline"}
_QUOTE_BAR = Text("▌ ", "dim")
_NARROWEST = 8  # columns that deep nesting leaves for the text


@dataclass(frozen=True)
class Block:
    """A part of a text that is drawn by itself: an item of a list, or any other top-level block."""

    start: int  # its first line in the text, or the blank line before that
    first_line: int  # the first that is not blank
    lines: list[Text]  # as it is drawn, with that blank line
    is_code: bool = False  # In fenced code, each line of the text gives one of `lines`.


def blocks_of(text: str, console: Console) -> list[Block]:
    """Draw a text for the console's width. Only lines of code may be wider."""
    with suppress(OverBudgetError, RecursionError):
        tokens = _PARSER.parse(text, {BUDGET: Budget(never_pause)})
        # The parser leaves out whatever is nested beyond its limit.
        if all(token.level + 1 < _PARSER.options["maxNesting"] for token in tokens):
            nodes = SyntaxTreeNode(tokens).children
            return list(_Drawing(text, console).blocks(nodes, console.width))
    return [Block(0, 0, [Text(line) for line in text.split("\n")])]


def _inline(node: SyntaxTreeNode) -> Text:
    if node.type in ("softbreak", "hardbreak"):
        return Text("\n")
    text = Text()
    for child in node.children:
        text += _inline(child)
    if not node.children and not node.is_nested:
        text.append(harmless(node.content))  # The parser decodes a bare link's %1b to an escape.
    text.stylize(_INLINE_STYLES.get(node.type, ""))
    address = str(node.attrs.get("href") or node.attrs.get("src") or "")
    if address and text.plain not in (address, address.partition(":")[2].lstrip("/")):
        text.append(f" ({address})", "dim")
    return text


def _with_prefix(lines: Iterable[Text], first: Text, others: Text) -> list[Text]:
    prefixed = []
    for number, line in enumerate(lines):
        prefixed.append(Text.assemble(others if number else first, line))
        prefixed[-1].rstrip()
    return prefixed or [first]


class _Drawing:
    """Draws the nodes of one text."""

    def __init__(self, text: str, console: Console) -> None:
        self._source = text.split("\n")
        self._console = console

    def blocks(self, nodes: Iterable[SyntaxTreeNode], width: int) -> Iterator[Block]:
        """As in the source, a blank line separates two blocks, or none does."""
        for outer in nodes:
            for node in outer.children if outer.type in _LISTS else [outer]:
                first = node.map[0] if node.map else 0
                has_gap = first > 0 and not self._source[first - 1].strip(" \t>")
                lines = self._lines(node, max(width, _NARROWEST))
                if has_gap:
                    yield Block(first - 1, first, [Text(), *lines], node.type == "fence")
                else:
                    yield Block(first, first, lines, node.type == "fence")

    def _lines(self, node: SyntaxTreeNode, width: int) -> list[Text]:
        match node.type:
            case "fence" | "code_block":
                return self._code(node)
            case "list_item":
                return self._item(node, width)
            case "blockquote" | "alert":
                lines = self._nested(node, width - len(_QUOTE_BAR))
                return _with_prefix(lines, _QUOTE_BAR, _QUOTE_BAR)
            case "table":
                return self._table(node, width)
            case "hr":
                return [Text("─" * width, "dim")]
        text = _inline(node)
        if node.type in ("heading", "alert_title"):
            text.stylize(_HEADING_STYLES.get(node.tag, "bold"))
        lines = list(text.wrap(self._console, width, overflow="fold"))
        for line in lines:
            line.rstrip()
        return lines

    def _nested(self, node: SyntaxTreeNode, width: int) -> list[Text]:
        blocks = list(self.blocks(node.children, width))
        lines = [line for block in blocks for line in block.lines]
        has_leading_gap = blocks and blocks[0].start < blocks[0].first_line
        return lines[1:] if has_leading_gap else lines

    def _item(self, node: SyntaxTreeNode, width: int) -> list[Text]:
        """An item keeps the number that the model wrote."""
        marker = f"{node.info}{node.markup} " if node.info else "• "
        if "checked" in node.meta:
            marker += "[x] " if node.meta["checked"] else "[ ] "
        lines = self._nested(node, width - len(marker))
        return _with_prefix(lines, Text(marker, "bold"), Text(" " * len(marker)))

    def _code(self, node: SyntaxTreeNode) -> list[Text]:
        """Code has no margin and no background, so that it can be copied from the screen."""
        from rich.syntax import Syntax  # It would delay the first token.

        code = node.content.removesuffix("\n")
        language = (node.info.split() or ["text"])[0]
        highlighted = Syntax("", language, theme="ansi_dark").highlight(code)
        lines = list(highlighted.split(allow_blank=True))[: code.count("\n") + 1]
        if node.type == "code_block":
            return _with_prefix(lines, Text("    "), Text("    "))
        opening = Text(node.markup + node.info, "dim")
        return [opening, *(lines if node.content else ()), Text(node.markup, "dim")]

    def _table(self, node: SyntaxTreeNode, width: int) -> list[Text]:
        header, *rows = (row for section in node.children for row in section.children)
        table = Table(*map(_column, header.children), box=box.SIMPLE_HEAD, show_edge=False)
        for row in rows:
            table.add_row(*map(_inline, row.children))
        if width < 4 * len(table.columns):  # The columns would have no room for any text.
            first, end = node.map or (0, 0)
            return [Text(line) for line in self._source[first:end]]
        options = self._console.options.update_width(width)
        return [
            Text.assemble(*((segment.text, segment.style or "") for segment in line))
            for line in self._console.render_lines(table, options, pad=False)
        ]


def _column(cell: SyntaxTreeNode) -> Column:
    column = Column(_inline(cell), overflow="fold")
    side = str(cell.attrs.get("style", "")).removeprefix("text-align:")
    if side == "right":
        column.justify = "right"
    elif side == "center":
        column.justify = "center"
    return column

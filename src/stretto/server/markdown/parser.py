"""markdown-it, set up for GitHub's Markdown as models write it.

Raw HTML stays text, and a picture becomes a link, so that nothing runs and nothing is fetched.
"""

import re
from collections.abc import Sequence
from html import escape
from itertools import groupby
from typing import Any

from markdown_it import MarkdownIt
from markdown_it.renderer import RendererHTML
from markdown_it.rules_block import StateBlock
from markdown_it.rules_core import StateCore
from markdown_it.rules_inline import StateInline, emphasis
from markdown_it.token import Token
from markdown_it.utils import EnvType
from mdit_py_plugins.gfm_autolink import gfm_autolink_plugin

from stretto.base.pacing import never_pause
from stretto.server.markdown import maths
from stretto.server.markdown.budget import Budget, OverBudgetError
from stretto.server.markdown.code import code_html

BUDGET = "budget"  # the key of the text's `Budget` in markdown-it's environment

_MAX_NESTING = 40  # A list takes two levels.
_FIRST_CJK = "\u2e80"  # These scripts have no spaces, so their emphasis starts within a word.
_HIDDEN_PIPE = "\ufdd0"  # a noncharacter
_CODE_SPAN = re.compile(r"`[^`]+`")
_LINE_BREAK = re.compile(r"<br ?/?>", re.IGNORECASE)
_MAX_MENDED_ROW = 2000  # characters


class _Parser(MarkdownIt):
    def validateLink(self, url: str) -> bool:
        return url.lower().startswith(("http://", "https://", "mailto:"))


class _Renderer(RendererHTML):
    """Each method renders the tokens of its name."""

    def fence(self, tokens: Sequence[Token], index: int, options: Any, env: EnvType) -> str:
        token = tokens[index]
        language = (token.info.split() or [""])[0]
        if language == "math":
            return self.display_maths(tokens, index, options, env)
        return code_html(token.content, language, env[BUDGET])

    code_block = fence  # type: ignore[assignment]

    def inline_maths(self, tokens: Sequence[Token], index: int, options: Any, env: EnvType) -> str:
        env[BUDGET].check()
        return maths.maths_html(tokens[index].content, is_display=False)

    def display_maths(self, tokens: Sequence[Token], index: int, options: Any, env: EnvType) -> str:
        env[BUDGET].check()
        return maths.maths_html(tokens[index].content, is_display=True)

    def link_open(self, tokens: Sequence[Token], index: int, options: Any, env: EnvType) -> str:
        return _link(tokens[index], "href", env)

    def image(self, tokens: Sequence[Token], index: int, options: Any, env: EnvType) -> str:
        token = tokens[index]
        label = token.content or str(token.attrs["src"])
        return f"{_link(token, 'src', env)}{escape(label)}</a>"

    def table_open(self, *_: Any) -> str:
        return '<div class="table"><table>'

    def table_close(self, *_: Any) -> str:
        return "</table></div>"

    def td_open(self, tokens: Sequence[Token], index: int, *_: Any) -> str:
        """The page's policy forbids the `style` attribute, so a class aligns the cell."""
        token = tokens[index]
        side = str(token.attrs.get("style", "")).removeprefix("text-align:")
        return f'<{token.tag} class="{side}">' if side else f"<{token.tag}>"

    th_open = td_open


def _link(token: Token, attribute: str, env: EnvType) -> str:
    address = str(token.attrs[attribute])
    env[BUDGET].count_link(address)
    return f'<a href="{escape(address)}">'


def _charge(state: StateBlock | StateInline, *_: Any) -> bool:
    """A rule that matches nothing. It lets the budget end a parse that takes too long."""
    state.env[BUDGET].step()
    return False


def _is_operand(character: str, brackets: str) -> bool:
    return character in brackets or (character.isalnum() and character < _FIRST_CJK)


def _operator(state: StateInline, silent: bool) -> bool:
    """Keep the asterisks of `2*3*4` and `x**2 + y**2`, which CommonMark takes for emphasis."""
    source = state.src
    start = state.pos
    if silent or source[start] != "*" or start == 0 or not _is_operand(source[start - 1], ")]"):
        return False
    known = len(state.delimiters)
    emphasis.tokenize(state, silent)
    if state.pos < state.posMax and _is_operand(source[state.pos], "(["):
        has_digit = source[start - 1].isdigit() or source[state.pos].isdigit()
        for delimiter in state.delimiters[known:]:
            delimiter.open = False  # It may still close, as in "**S**imple".
            if has_digit and state.pos - start == 1:
                delimiter.close = False
    return True


def _line_break(state: StateInline, silent: bool) -> bool:
    """Read `<br>`, which is the only way to break a line in a table's cell."""
    found = _LINE_BREAK.match(state.src, state.pos, state.posMax)
    if found:
        if not silent:
            state.push("hardbreak", "br", 0)
        state.pos = found.end()
    return bool(found)


def _hide_pipes(state: StateCore) -> None:
    """Keep `$|x|$` and `a || b` in one cell. A table would drop the cells that they push out."""

    def hidden(found: re.Match[str]) -> str:
        is_span = found.re is _CODE_SPAN or maths.is_formula(found)
        return re.sub(r"(?<!\\)\|", _HIDDEN_PIPE, found[0]) if is_span else found[0]

    lines = []
    source = state.src.replace(_HIDDEN_PIPE, "\ufffd")
    for is_table, run in groupby(source.split("\n"), lambda line: line.lstrip().startswith("|")):
        rows = list(run)
        pipes = rows[1].count("|") if is_table and len(rows) > 1 else None  # of the ruled row
        for row in rows:
            if pipes and row.count("|") > pipes and len(row) <= _MAX_MENDED_ROW:
                state.env[BUDGET].check()
                row = maths.FORMULA.sub(hidden, _CODE_SPAN.sub(hidden, row))
            lines.append(row)
    state.src = "\n".join(lines)


def _check_nesting(state: StateCore) -> None:
    """markdown-it silently drops whatever lies deeper than its limit."""
    if any(token.level + token.nesting >= _MAX_NESTING for token in state.tokens):
        raise OverBudgetError


def _restore_pipes(state: StateCore) -> None:
    for token in state.tokens:
        token.content = token.content.replace(_HIDDEN_PIPE, "|")


def new_parser() -> MarkdownIt:
    options = {
        "html": False,
        "breaks": True,
        "tasklists": True,
        "alerts": True,
        "maxNesting": _MAX_NESTING,
    }
    parser = _Parser("commonmark", options, renderer_cls=_Renderer)
    parser.enable(["table", "strikethrough"])
    parser.use(gfm_autolink_plugin)
    parser.core.ruler.before("block", "hide_pipes", _hide_pipes)
    parser.core.ruler.after("block", "restore_pipes", _restore_pipes)
    parser.core.ruler.after("block", "check_nesting", _check_nesting)
    interrupts = ["paragraph", "reference", "blockquote", "list"]
    parser.block.ruler.before("table", "charge", _charge, {"alt": interrupts})
    parser.block.ruler.before("table", "maths", maths.block_rule, {"alt": interrupts})
    parser.inline.ruler.before("text", "charge", _charge)
    parser.inline.ruler.before("escape", "maths", maths.inline_rule)
    parser.inline.ruler.before("emphasis", "operator", _operator)
    parser.inline.ruler.before("autolink", "line_break", _line_break)
    parser.render("*a*", {BUDGET: Budget(never_pause)})  # It builds its tables before threads meet.
    return parser


PARSER = new_parser()

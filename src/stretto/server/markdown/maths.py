r"""LaTeX within Markdown: where a formula starts and ends, and its MathML.

Models mix `$...$`, `$ ... $`, `$$...$$`, `\(...\)` and `\[...\]`, open a display in the middle of
a paragraph, and write prices too. No plugin of markdown-it reads all of that.
"""

import html
import re
from itertools import pairwise
from xml.etree.ElementTree import Element, tostring

from markdown_it.rules_block import StateBlock
from markdown_it.rules_inline import StateInline

MAX_FORMULA = 4000  # characters
_MAX_LINES = 100  # of a display

_ANY = rf"[\s\S]{{1,{MAX_FORMULA}}}?"
_IN_DOLLARS = rf"(?:\\.|[^\\$`\n]){{1,{MAX_FORMULA}}}+"
FORMULA = re.compile(
    rf"""
    \\\( (?P<parentheses>{_ANY}) \\\)
    | \\\[ (?P<brackets>{_ANY}) \\\]
    | \$\$ (?P<double>{_ANY}) \$\$
    | (?<![0-9A-Za-z$]) \$ (?P<single>{_IN_DOLLARS}) \$ (?![0-9])
    """,
    re.VERBOSE,
)
_SIGN_OF_MATHS = re.compile(r"[\\^_=+<>]")
_TWO_WORDS = re.compile(r"\w\s+\w")
_PROSE = re.compile(r"\s[a-z]{2,}\s")
_DISPLAY_OPENING = re.compile(r"\$\$|\\\[|\\begin\{((?:equation|align|gather)\*?)\}")

_MACRO = re.compile(r"\\(?:def|newcommand|newenvironment)(?![a-zA-Z])")
_ENVIRONMENT = re.compile(r"\\(begin|end)\{(aligned|gathered|gather\*?)\}")
_FUNCTION = re.compile(r"[a-z]{2,}")
_CHARACTER_REFERENCE = re.compile(r"&#x[0-9A-Fa-f]{1,6};")


def is_formula(found: re.Match[str]) -> bool:
    """Whether a match of `FORMULA` is maths, and not prices, shell variables or a citation."""
    if found["brackets"]:
        return not re.fullmatch(r"[\w ,.-]+", found["brackets"]) or found["brackets"][0] == " "
    inner = found["single"]
    if not inner:
        return True
    latex = inner.strip()
    if not latex or latex[0] in "),;:/" or (latex[-1] in "(/:,;" and "\\" not in latex):
        return False
    has_sign = bool(_SIGN_OF_MATHS.search(latex))
    if inner != latex:
        return inner[0] == inner[-1] == " " and (has_sign or not _TWO_WORDS.search(latex))
    following = found.string[found.end() : found.end() + 1]
    if following.isascii() and following.isalpha():  # as in $n$th, but not in $HOME$SUFFIX
        return following.islower() and (len(latex) == 1 or "\\" in latex or "^" in latex)
    return has_sign or not (latex[0].isdigit() and _PROSE.search(latex))  # as in "$5 or 5$"


def inline_rule(state: StateInline, silent: bool) -> bool:
    """Read a formula within a paragraph, a heading or a cell."""
    if state.src[state.pos] not in "$\\":
        return False
    found = FORMULA.match(state.src, state.pos, state.posMax)
    if not (found and is_formula(found)):
        return False
    if not silent:
        is_display = found.lastgroup in ("brackets", "double")
        token = state.push("display_maths" if is_display else "inline_maths", "math", 0)
        token.content = found[found.lastgroup or 0]
    state.pos = found.end()
    return True


def block_rule(state: StateBlock, start: int, end: int, silent: bool) -> bool:
    """Read a display on lines of its own, so that a line such as "- b" does not start a list."""

    def line(number: int) -> str:
        return state.src[state.bMarks[number] + state.tShift[number] : state.eMarks[number]]

    position = state.bMarks[start] + state.tShift[start]
    opening = _DISPLAY_OPENING.match(state.src, position)
    if not opening:
        return False
    environment = opening[1]
    closing = rf"\end{{{environment}}}" if environment else opening[0].replace("[", "]")
    lines: list[str] = []
    is_closed = False
    for number in range(start, min(end, start + _MAX_LINES)):
        text = line(number).rstrip()
        if not text:
            return False
        if not lines:
            text = text.removeprefix(opening[0])
        text, found, rest = text.partition(closing)
        if rest:
            return False  # Prose follows, so the inline rule takes the formula.
        lines.append(text)
        if found:
            is_closed = True
            break
    # A display that is still being written runs to the end of the text.
    is_unfinished = not lines[0] and start + len(lines) == state.lineMax
    if not (is_closed or is_unfinished):
        return False
    if not silent:
        state.line = start + len(lines)
        token = state.push("display_maths", "math", 0)
        token.map = [start, state.line]
        latex = "\n".join(lines)
        token.content = f"{opening[0]}{latex}{closing}" if environment else latex
    return True


def _mend(element: Element) -> None:
    """Put right what the converter leaves for a browser to get wrong."""
    # Its texts hold character references beside raw "<" and "&", which its own serialiser would
    # leave unescaped.
    text = _CHARACTER_REFERENCE.sub(lambda found: html.unescape(found[0]), element.text or "")
    element.text = text
    if element.tag == "mi" and text in ("±", "∓"):
        element.tag = "mo"
    for name, argument in pairwise(element if element.tag in ("mrow", "mtd") else ()):
        if name.tag == "mi" and _FUNCTION.fullmatch(name.text or "") and argument.tag != "mo":
            name.text = f"{name.text}\N{THIN SPACE}"  # as in "sin x"


def _mathml(latex: str, display: str) -> str | None:
    from latex2mathml.converter import convert_to_element  # The terminal starts without it.

    if len(latex) > MAX_FORMULA or _MACRO.search(latex):  # Macros can expand exponentially.
        return None
    # The converter knows these environments only under other names.
    latex = _ENVIRONMENT.sub(
        lambda found: rf"\{found[1]}{{{'align*' if found[2] == 'aligned' else 'matrix'}}}", latex
    )
    try:
        root = convert_to_element(latex, display=display)
        for element in root.iter():
            _mend(element)
        return tostring(root, encoding="unicode", short_empty_elements=False)
    except Exception:  # Its errors have no common base, and bad input also raises built-in ones.
        return None


def maths_html(latex: str, *, is_display: bool) -> str:
    """A formula as MathML, or as its source if it cannot be converted."""
    display = "block" if is_display else "inline"
    latex = latex.strip()
    content = _mathml(latex, display) or f"<code>{html.escape(latex)}</code>"
    return f'<span class="maths {display}">{content}</span>'

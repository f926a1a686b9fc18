"""The regular expressions of JSON schemas, which are written in JavaScript's syntax."""

import re
from functools import lru_cache

import regex

# The `regex` package copies a group once for each repetition that it must have. A pattern is
# refused if it would have more pieces than this when it is written out in that way.
MAX_EXPANDED_PIECES = 100_000
MAX_PATTERN_CHARACTERS = 65_536

# An escape, a character class, the opening of a look-around, a counted repetition, or a character.
_PIECE = re.compile(
    r"\\[pPux]\{[^{}]*\}|\\k<\w+>|\\.|\[(?:\\.|[^\]\\])*+\]?|\(\?<?[=!]|\{\d+(?:,\d*)?\}|.",
    re.DOTALL,
)
_ESCAPE = re.compile(r"\\u\{([0-9a-fA-F]{1,6})\}|\\k<(\w+)>|\\.", re.DOTALL)
_LOOK_AROUNDS = ("(?=", "(?!", "(?<=", "(?<!")
_ASCII_RANGES = {r"\d": "0-9", r"\w": "_0-9A-Za-z"}  # JavaScript's classes hold only ASCII.
_PYTHON_SPELLINGS = {
    r"\d": "[0-9]",
    r"\D": "[^0-9]",
    r"\w": "[_0-9A-Za-z]",
    r"\W": "[^_0-9A-Za-z]",
    r"\b": r"(?a:\b)",
    r"\B": r"(?a:\B)",
    "$": r"\Z",  # Python's `$` also matches before a final newline.
    "[^]": r"[\s\S]",
    "[]": "(?!)",
}

_DATE = r"\d{4}-(0[1-9]|1[0-2])-(0[1-9]|[12]\d|3[01])"
_TIME = r"([01]\d|2[0-3]):[0-5]\d:([0-5]\d|60)(\.\d+)?([zZ]|[+-]([01]\d|2[0-3]):[0-5]\d)"
_OCTET = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_HEX = "[0-9a-fA-F]"

# The formats that llguidance enforces in JSON. These looser patterns stand in for its own in the
# check, and where a tool call writes strings without quotes.
STANDARD_FORMATS = {
    "date": f"^{_DATE}$",
    "time": f"^{_TIME}$",
    "date-time": f"^{_DATE}[tT]{_TIME}$",
    "duration": r"^P(\d+[YMWD])*(T(\d+[HMS])+)?$",
    "email": r"^[!-?A-~]+@[!-?A-~]+$",
    "hostname": r"^[a-zA-Z0-9][a-zA-Z0-9.-]*$",
    "ipv4": rf"^({_OCTET}\.){{3}}{_OCTET}$",
    "ipv6": rf"^{_HEX}{{0,4}}(:{_HEX}{{0,4}}){{2,8}}(\.\d{{1,3}}){{0,3}}$",
    "uuid": f"^{_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}$",
    "uri": r"^[a-zA-Z][a-zA-Z0-9+.-]*:[!-~]*$",
}
# Pydantic names a UUID's version in its format. Any format that is not here is an annotation.
FORMATS = STANDARD_FORMATS | {
    f"uuid{n}": f"^{_HEX}{{8}}-{_HEX}{{4}}-{n}{_HEX}{{3}}-[89abAB]{_HEX}{{3}}-{_HEX}{{12}}$"
    for n in range(1, 9)
}


@lru_cache(maxsize=64)
def compile_pattern(pattern: str) -> regex.Pattern[str]:
    """Compile a pattern with JavaScript's meaning. Raise ValueError if that cannot be done."""
    if len(pattern) > MAX_PATTERN_CHARACTERS:
        raise ValueError(f"it is longer than {MAX_PATTERN_CHARACTERS} characters")
    pieces = _PIECE.findall(pattern)
    # Verbose mode would hide repetitions from the count, by allowing spaces inside them.
    if re.search(r"\(\?[\w-]*x[\w-]*[:)]|\(\?#", pattern):
        raise ValueError("comments and the flag x are not supported")
    if _expanded_size(pieces) > MAX_EXPANDED_PIECES:
        raise ValueError(f"its repetitions make more than {MAX_EXPANDED_PIECES} pieces")
    try:
        return regex.compile("".join(map(_in_python_syntax, pieces)), cache_pattern=False)
    except (regex.error, RecursionError, OverflowError, KeyError) as error:
        raise ValueError(str(error)) from None


def _expanded_size(pieces: list[str]) -> int:
    """Count the pieces that a pattern has when its required repetitions are written out."""
    open_groups = [0]  # the size so far of the pattern, and of each group that is open
    last_size = 0  # of the piece or group that a repetition would apply to
    for piece in pieces:
        if piece[0] == "(":
            open_groups.append(1)
        elif piece == ")" and len(open_groups) > 1:
            last_size = open_groups.pop()
            open_groups[-1] += last_size
        elif piece == "+" or (piece[0] == "{" and len(piece) > 1):
            required = 1 if piece == "+" else int(piece[1:-1].partition(",")[0])
            open_groups[-1] += last_size * required
            last_size *= required + 1
        else:
            last_size = 1
            open_groups[-1] += 1
        if open_groups[-1] > MAX_EXPANDED_PIECES:
            break
    return sum(open_groups)


def _in_python_syntax(piece: str) -> str:
    def respell(escape: re.Match[str]) -> str:
        code_point, group_name = escape.groups()
        if code_point:
            return f"\\U{int(code_point, 16):08x}"
        if group_name:
            return f"(?P={group_name})"
        return _ASCII_RANGES.get(escape[0], escape[0])

    return _PYTHON_SPELLINGS.get(piece) or _ESCAPE.sub(respell, piece)


def without_assertions(pattern: str) -> str:
    """Leave out look-arounds and word boundaries. The result matches all that the pattern does."""
    kept = []
    depth = 0  # of groups, inside a look-around
    for piece in _PIECE.findall(pattern):
        if piece in _LOOK_AROUNDS or (depth and piece == "("):
            depth += 1
        elif depth and piece == ")":
            depth -= 1
        elif not depth and piece not in (r"\b", r"\B"):
            kept.append(piece)
    return "".join(kept)


def as_full_match(pattern: str) -> str:
    """Rewrite a pattern that may match anywhere as one that must match the whole string."""
    branches: list[list[str]] = [[]]
    depth = 0
    for piece in _PIECE.findall(pattern):
        if piece == "|" and not depth:
            branches.append([])
            continue
        if piece[0] == "(":
            depth += 1
        elif piece == ")":
            depth -= 1
        branches[-1].append(piece)

    def padded(pieces: list[str]) -> str:
        before = "" if "^" in pieces else "(?s:.*)"
        after = "" if "$" in pieces else "(?s:.*)"
        body = "".join(piece for piece in pieces if piece not in ("^", "$"))
        return f"{before}(?:{body}){after}"

    return "|".join(map(padded, branches))


def one_of_names(names: list[str]) -> str:
    """Write a pattern that matches exactly these strings, in Python and in llguidance alike."""
    escaped = (re.sub(r"[\\.+*?()|\[\]{}^$]", r"\\\g<0>", name) for name in names)
    return f"^(?:{'|'.join(escaped)})$"

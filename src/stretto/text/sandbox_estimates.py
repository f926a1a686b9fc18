"""Estimates of what a filter or a string method would cost, made before it runs.

Each estimate takes the same arguments as the operation, with Jinja's or Python's names for them,
and returns a number of characters. Only operations that can multiply a value's size need one.
"""

import re
import string
from collections.abc import Callable, Iterable, Sized
from typing import Any, TypeAlias

from stretto.text.sandbox_meter import ITEM_CHARACTERS, check_size, current_meter, limit_error

Estimate: TypeAlias = Callable[..., int]

_STEPS_PER_CHARACTER = 64  # Work that makes no text, such as a search, is charged at this rate.
_LINE_BREAKS = "\n\r\v\f\x1c\x1d\x1e\x85\u2028\u2029"  # those of str.splitlines
_MAX_WIDTH_DIGITS = 12  # A width that has this many is already far over the limit.


def widest(*values: Any) -> int:
    """Find the largest of these arguments: a number by its value, and a string by its length."""
    numbers = [abs(value) for value in values if isinstance(value, int)]
    lengths = [len(value) for value in values if isinstance(value, str)]
    return max(numbers + lengths, default=0)


def as_list(subject: Any, /, *arguments: Any, **keywords: Any) -> int:
    """Estimate an operation that turns a string into a list of its characters."""
    return ITEM_CHARACTERS * len(subject) if isinstance(subject, str) else 0


def _padding(subject: Any, /, *arguments: Any, **keywords: Any) -> int:
    """Estimate an operation whose result is as long as one of its arguments says."""
    return as_list(subject) + ITEM_CHARACTERS * widest(*arguments, *keywords.values())


def _sort_keys(subject: Any, /, *arguments: Any, **keywords: Any) -> int:
    """Estimate an operation that gives each item a key, whose default may be an argument."""
    items = len(subject) if isinstance(subject, Sized) else 0
    return as_list(subject) + (items + ITEM_CHARACTERS) * widest(*arguments, *keywords.values())


def _line_count(text: str) -> int:
    return 1 + sum(map(text.count, _LINE_BREAKS))


def _splitlines(text: str, keepends: Any = False) -> int:
    return ITEM_CHARACTERS * _line_count(text)


def _indent(s: Any, width: Any = 4, *rest: Any, **keywords: Any) -> int:
    return _line_count(str(s)) * (ITEM_CHARACTERS + widest(width))


def _search(subject: Any, chars: Any = "", *rest: Any, **keywords: Any) -> int:
    """Estimate a search that may compare all of `chars` at each place in the subject."""
    return len(str(subject)) * widest(chars) // _STEPS_PER_CHARACTER


def _split(text: str, sep: Any = None, maxsplit: int = -1) -> int:
    cuts = text.count(sep) if sep else len(text) // 2
    if maxsplit >= 0:
        cuts = min(cuts, maxsplit)
    return ITEM_CHARACTERS * cuts + _search(text, sep)


def _replace(s: Any, old: Any, new: Any, count: Any = None) -> int:
    return str(s).count(str(old)) * len(str(new))


def _join_filter(value: Any, d: Any = "", attribute: Any = None) -> int:
    if not isinstance(value, Sized):
        return 0
    return as_list(value) + (len(value) - 1) * len(str(d))


def _join_method(separator: str, items: Any) -> int:
    return _join_filter(items, separator)


def _sum(iterable: Any, attribute: Any = None, start: Any = 0) -> int:
    """Estimate a sum. A sum of lists copies its result at each step."""
    if not isinstance(start, Sized):
        return 0
    return len(iterable) * current_meter.get().measure([iterable, start]) // _STEPS_PER_CHARACTER


def _fields(specifications: Iterable[str], *values: Any) -> int:
    """Estimate a format's fields. Each may be as wide as its numbers say, and show every value."""
    each_field = ITEM_CHARACTERS + current_meter.get().measure(values)
    characters = 0
    for specification in specifications:
        widths = re.findall(r"[^\D0]\d*", specification)
        characters += each_field + sum(int(width[:_MAX_WIDTH_DIGITS]) for width in widths)
        check_size(characters)
    return characters


def percent_format(subject: Any, /, *arguments: Any, **keywords: Any) -> int:
    """Estimate formatting with `%`."""
    text = str(subject)
    # The key in `%(key)9s` may hold anything, so a width is also sought after each bracket.
    fields = re.finditer(r"%[-#+_^ .\d]*|\)[-#+ .]*\d[-#+ .\d]*(?=\w)", text)
    numbers = [argument for argument in arguments if isinstance(argument, int)]
    starred_widths = widest(*numbers) * text.count("*")
    return _fields((field[0] for field in fields), arguments, keywords) + starred_widths


def _brace_format(text: str, /, *arguments: Any, **keywords: Any) -> int:
    """Estimate `str.format`."""
    check_size(ITEM_CHARACTERS * text.count("{"))
    specifications = [
        specification or ""
        for _, name, specification, _ in string.Formatter().parse(text)
        if name is not None
    ]
    if any("{" in specification for specification in specifications):
        raise limit_error("takes the width of a field from a value")
    return _fields(specifications, arguments, keywords)


FILTERS: dict[str, Estimate] = {
    **dict.fromkeys(("batch", "center", "round", "slice"), _padding),
    **dict.fromkeys(("groupby", "max", "min", "sort", "unique"), _sort_keys),
    **dict.fromkeys(("list", "title", "wordcount"), as_list),
    "format": percent_format,
    "indent": _indent,
    "join": _join_filter,
    "replace": _replace,
    "sum": _sum,
    "trim": _search,
}
# These tests apply `%` to their subject, which formats it if it is a string.
TESTS: dict[str, Estimate] = dict.fromkeys(("divisibleby", "even", "odd"), percent_format)
STRING_METHODS: dict[str, Estimate] = {
    **dict.fromkeys(("center", "ljust", "rjust", "zfill"), _padding),
    **dict.fromkeys(("format", "format_map"), _brace_format),
    **dict.fromkeys(("lstrip", "rstrip", "strip", "rfind", "rindex", "rpartition"), _search),
    **dict.fromkeys(("rsplit", "split"), _split),
    "join": _join_method,
    "replace": _replace,
    "splitlines": _splitlines,
}

"""Unicode's rough edges: halves of surrogate pairs, and normalising in linear time."""

import io
import unicodedata
from collections import defaultdict
from itertools import groupby

import regex

from stretto.base.pacing import Pause, never_pause

# `unicodedata` sorts a run of combining marks in quadratic time, and holds the GIL meanwhile. It
# is given no unsorted run that is longer than this.
_MOST_MARKS = 64
_LONG_RUN_OF_MARKS = regex.compile(rf"\p{{M}}{{{_MOST_MARKS},}}")


def well_formed(text: str) -> str:
    """Replace each half of a surrogate pair that stands alone with U+FFFD.

    JavaScript clients make such halves when they cut a string in the middle of an emoji.
    """
    if text.isascii():
        return text
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def nfc(text: str, pause: Pause = never_pause) -> str:
    """The text in Unicode's normal form C."""
    if text.isascii():
        return text
    presorted = _LONG_RUN_OF_MARKS.sub(lambda run: _in_canonical_order(run[0], pause), text)
    return unicodedata.normalize("NFC", presorted)


def _in_canonical_order(marks: str, pause: Pause) -> str:
    """Decompose the marks, and sort them by combining class. None moves past one of class 0."""
    ordered = io.StringIO()
    by_class: defaultdict[int, io.StringIO] = defaultdict(io.StringIO)  # since the last of class 0

    def flush() -> None:
        ordered.writelines(by_class.pop(each).getvalue() for each in sorted(by_class))

    for start in range(0, len(marks), _MOST_MARKS):
        pause()
        decomposed = unicodedata.normalize("NFD", marks[start : start + _MOST_MARKS])
        for combining_class, run in groupby(decomposed, unicodedata.combining):
            if combining_class == 0:
                flush()
            by_class[combining_class].write("".join(run))
    flush()
    return ordered.getvalue()

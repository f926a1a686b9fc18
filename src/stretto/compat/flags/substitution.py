"""The ${NAME} and ${NAME:-default} references in a launch profile.

A reference to a variable that is not set is an error only if its text is used in the end, and the
command line may yet override that text. So the reference stays in the text as a marker.
"""

import re
from collections.abc import Iterable, Mapping

from stretto.base.errors import InputError

_REFERENCE = re.compile(r"\$\{(?P<name>\w+)(?::-(?P<default>[^}]*))?\}")
_UNSET_MARKER = re.compile("\0(\\w+)\0")  # No real argument can hold a NUL.


def substitute(text: str, variables: Mapping[str, str]) -> str:
    def value_of(reference: re.Match[str]) -> str:
        name = reference["name"]
        default = reference["default"]
        return variables.get(name) or (f"\0{name}\0" if default is None else default)

    return _REFERENCE.sub(value_of, text)


def unset_in(text: str | None) -> list[str]:
    """The names of the variables that `substitute` found unset in this text."""
    return _UNSET_MARKER.findall(text or "")


def parse_assignments(assignments: Iterable[str]) -> dict[str, str]:
    """The variables that the values of --set flags assign."""
    variables = {}
    for assignment in assignments:
        match = re.fullmatch(r"(?s)(\w+)=(.*)", assignment)
        if not match:
            raise InputError(f"--set takes NAME=VALUE, not {assignment!r:.80}", "set")
        variables[match[1]] = match[2]
    return variables

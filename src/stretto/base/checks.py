"""Dataclass fields that declare their range or their choices, and are checked on entry."""

import difflib
import os
from collections.abc import Collection, Mapping
from dataclasses import field, fields, replace
from numbers import Integral, Real
from typing import Any, Self

from stretto.base.errors import InputError

INT32_MAX = 2**31 - 1


def whole(default: int | None, least: int, most: int = INT32_MAX) -> Any:
    return field(default=default, metadata={"kind": Integral, "range": (least, most)})


def real(default: float | None, least: float, most: float) -> Any:
    return field(default=default, metadata={"kind": Real, "range": (least, most)})


def one_of(*choices: Any) -> Any:
    return field(default=choices[0], metadata={"choices": choices})


class Checked:
    """A dataclass whose fields declare their range or their choices."""

    def __post_init__(self) -> None:
        for each in fields(self):  # type: ignore[arg-type]
            value, rule = getattr(self, each.name), each.metadata
            if value is None and each.default is None:
                continue
            if "choices" in rule:
                value = check_choice(each.name, value, rule["choices"])
            elif "path" in rule:
                if not isinstance(value, str | os.PathLike):
                    raise InputError(f"{each.name} must be a path", each.name)
                value = os.fspath(value)
            elif "kind" in rule:
                value = check_number(each.name, value, rule["kind"], *rule["range"])
            object.__setattr__(self, each.name, value)

    @classmethod
    def names(cls) -> list[str]:
        return [each.name for each in fields(cls)]  # type: ignore[arg-type]

    def changed(self, changes: Mapping[str, Any]) -> Self:
        """A copy with these changes. None leaves a field as it is."""
        refuse_unknown(changes, self.names())
        given = {name: value for name, value in changes.items() if value is not None}
        return replace(self, **given)  # type: ignore[type-var]


def refuse_unknown(names: Collection[str], known: Collection[str]) -> None:
    for name in names:
        if name not in known:
            close = difflib.get_close_matches(name, known, n=1)
            hint = f"; did you mean {close[0]!r}?" if close else ""
            raise InputError(f"{name!r} is not a known option{hint}", name)


def check_choice(name: str, value: Any, choices: tuple[Any, ...]) -> Any:
    value = value.lower() if isinstance(value, str) else value
    if isinstance(value, bool) and "on" in choices:
        value = "on" if value else "off"
    if type(value) is not type(choices[0]) or value not in choices:
        known = ", ".join(map(str, choices))
        raise InputError(f"{name} must be one of {known}, not {str(value)[:40]!r}", name)
    return value


def check_number(name: str, value: Any, kind: Any, least: float, most: float) -> float:
    if isinstance(value, bool) or not isinstance(value, kind) or not least <= value <= most:
        noun = "a whole number" if kind is Integral else "a number"
        raise InputError(f"{name} must be {noun} from {least} to {most}, not {value!r:.40}", name)
    return int(value) if kind is Integral else float(value)

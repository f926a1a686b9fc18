"""Typed access to a model's key-value pairs, which come from a file and may be anything."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from stretto.base.errors import ModelError

T = TypeVar("T")

_LARGEST_NUMBER = 1e30  # well within the range of an f32


@dataclass(frozen=True)
class Metadata:
    """The keys of a GGUF header or of a JSON object, seen from a prefix such as "llama.rope.".

    A getter without a default refuses a missing key, and every getter refuses a wrong type.
    A key whose value is None counts as missing.
    """

    source: str  # names the file in error messages
    values: Mapping[str, Any]
    prefix: str = ""
    # The whole names of the keys that were asked for, through this view or one derived from it.
    read_keys: set[str] = field(default_factory=set, compare=False, repr=False)

    def under(self, prefix: str) -> "Metadata":
        """A view of the keys that begin with `prefix` and a dot."""
        return replace(self, prefix=f"{self.prefix}{prefix}.")

    def with_values(self, changes: Mapping[str, Any]) -> "Metadata":
        """A copy in which these keys have other values."""
        changed = {self.prefix + key: value for key, value in changes.items()}
        return replace(self, values={**self.values, **changed})

    def unread(self) -> dict[str, Any]:
        """The keys under the prefix that no getter has asked for, with their values."""
        return {
            key.removeprefix(self.prefix): value
            for key, value in self.values.items()
            if key.startswith(self.prefix) and key not in self.read_keys and value is not None
        }

    def __contains__(self, key: str) -> bool:
        return self.values.get(self.prefix + key) is not None

    def get(self, key: str) -> Any:
        self.read_keys.add(self.prefix + key)
        return self.values.get(self.prefix + key)

    def error(self, key: str, problem: str) -> ModelError:
        """An error that names the file and the key. `problem` continues the sentence."""
        return ModelError(f"{self.source}: {self.prefix}{key} {problem}")

    def _typed(self, key: str, kinds: tuple[type, ...], default: T | None) -> T:
        value = self.get(key)
        if value is None:
            if default is None:
                raise self.error(key, "is missing")
            return default
        if type(value) not in kinds:
            raise self.error(key, f"should be {kinds[0].__name__}, not {type(value).__name__}")
        return value  # type: ignore[no-any-return]

    def text(self, key: str, default: str | None = None) -> str:
        return self._typed(key, (str,), default)

    def flag(self, key: str, default: bool | None = None) -> bool:
        return self._typed(key, (bool,), default)

    def integer(
        self, key: str, default: int | None = None, *, least: int = 1, most: int = 2**31 - 1
    ) -> int:
        """The bounds apply to the file's value, and not to the default."""
        value = self._typed(key, (int,), default)
        if key in self and not least <= value <= most:
            raise self.error(key, f"is {value}, outside {least} to {most}")
        return value

    def number(self, key: str, default: float | None = None, *, least: float = 1e-30) -> float:
        """A finite number, which must be positive unless `least` says otherwise."""
        value = self._typed(key, (float, int), default)
        if key in self and not (least <= value <= _LARGEST_NUMBER and math.isfinite(value)):
            raise self.error(key, f"is {value}, which is out of range")
        return float(value)

    def items(self, key: str, kind: type[T], default: list[T] | None = None) -> list[T]:
        """A list whose items all have the type `kind`."""
        values = self._typed(key, (list,), default)
        if not set(map(type, values)) <= {kind}:
            raise self.error(key, f"should be a list of {kind.__name__}")
        return values

    def numbers(self, key: str) -> list[float]:
        values: list[Any] = self._typed(key, (list,), None)
        if not set(map(type, values)) <= {int, float}:
            raise self.error(key, "should be a list of numbers")
        return values

    def mapping(self, key: str) -> "Metadata":
        """A nested JSON object, which is empty if the key is missing."""
        empty: dict[str, Any] = {}
        return Metadata(f"{self.source}: {key}", self._typed(key, (dict,), empty))

    def mappings(self, key: str) -> list["Metadata"]:
        """A list of nested JSON objects, which is empty if the key is missing."""
        return [Metadata(f"{self.source}: {key}", each) for each in self.items(key, dict, [])]

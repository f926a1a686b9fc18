"""Typed access to a model's key-value pairs, which come from a file and may be anything."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from stretto.base.errors import ModelError

T = TypeVar("T")


@dataclass(frozen=True)
class Metadata:
    """A getter without a default refuses a missing key; every getter refuses a wrong type."""

    source: str
    values: Mapping[str, Any]
    prefix: str = ""

    def under(self, prefix: str) -> "Metadata":
        return Metadata(self.source, self.values, f"{self.prefix}{prefix}.")

    def __contains__(self, key: str) -> bool:
        return self.get(key) is not None

    def get(self, key: str) -> Any:
        return self.values.get(self.prefix + key)

    def error(self, key: str, problem: str) -> ModelError:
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
        value = self._typed(key, (int,), default)
        if key in self and not least <= value <= most:
            raise self.error(key, f"is {value}, outside {least} to {most}")
        return value

    def number(self, key: str, default: float | None = None, *, least: float = 1e-30) -> float:
        value = self._typed(key, (float, int), default)
        if key in self and not (least <= value <= 1e30 and math.isfinite(value)):
            raise self.error(key, f"is {value}, which is out of range")
        return float(value)

    def items(self, key: str, kind: type[T], default: list[T] | None = None) -> list[T]:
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
        """A nested JSON object; empty if it is absent."""
        empty: dict[str, Any] = {}
        return Metadata(f"{self.source}: {key}", self._typed(key, (dict,), empty))

    def mappings(self, key: str) -> list["Metadata"]:
        return [Metadata(f"{self.source}: {key}", each) for each in self.items(key, dict, [])]

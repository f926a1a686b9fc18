"""Execution rules: ordered tables in Doppler's JSON form. The first entry that matches decides."""

import json
import operator
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from stretto.base.errors import InputError

MAX_BYTES = 1 << 20

FACTS: Mapping[str, type] = {
    **dict.fromkeys(("hasDevice", "useGPU", "debug", "disableCommandBatching"), bool),
    **dict.fromkeys(("gpuSamplingAvailable", "disableMultiTokenDecode", "isBdpaPagedLayout"), bool),
    **dict.fromkeys(("finitenessFallbackWindowOpen", "selfSpeculationEnabled"), bool),
    **dict.fromkeys(("hasLinearAttentionLayers", "hasHotVocabularyBatchDecode"), bool),
    **dict.fromkeys(("hasRangeBackedPerLayerInputs", "hasGpuSplitPerLayerInputs"), bool),
    **dict.fromkeys(("kvLayout", "modelId", "activationDtype"), str),
    **dict.fromkeys(("batchSize", "numLayers", "hiddenSize"), int),
    **dict.fromkeys(("currentSeqLen", "maxDecodeTokens", "numTokens"), int),
}


def _is_count(value: Any) -> bool:
    return type(value) is int and value > 0


_FLAG = ("true or false", lambda value: type(value) is bool)
_VALUES: Mapping[str, tuple[str, Callable[[Any], bool]]] = {
    "decodeRecorderEnabled": _FLAG,
    "profileDecodeRecorderEnabled": _FLAG,
    "batchDecodeEnabled": _FLAG,
    "maxBatchDecodeTokens": (
        "a positive whole number or null",
        lambda v: v is None or _is_count(v),
    ),
    "prefillRecorderChunkLayers": ("a positive whole number", _is_count),
    "finitenessFallbackActivationDtype": ('"f32" or "f16"', lambda value: value in ("f32", "f16")),
}
DEFAULTS: Mapping[str, list[dict[str, Any]]] = {
    "decodeRecorderEnabled": [
        {"match": {"hasDevice": True, "disableCommandBatching": False}, "value": True},
        {"value": False},
    ],
    "profileDecodeRecorderEnabled": [{"value": True}],
    "batchDecodeEnabled": [
        {"match": {"disableCommandBatching": True}, "value": False},
        {"match": {"finitenessFallbackWindowOpen": True}, "value": False},
        {
            "match": {"batchSize": {"gt": 1}, "useGPU": True, "gpuSamplingAvailable": True},
            "value": True,
        },
        {"value": False},
    ],
    # A large model's burst would hold back its text, and gain little.
    "maxBatchDecodeTokens": [{"match": {"hiddenSize": {"gte": 5120}}, "value": 2}, {"value": None}],
    # Some systems reset a GPU whose submission takes two seconds.
    "prefillRecorderChunkLayers": [
        {"match": {"numTokens": {"gt": 128}}, "value": 4},
        {"value": 16},
    ],
    "finitenessFallbackActivationDtype": [{"value": "f32"}],
}


def _equals(a: Any, b: Any) -> bool:
    return isinstance(a, bool) == isinstance(b, bool) and bool(a == b)


def _alternatives(operand: Any) -> list[Any]:
    return operand if isinstance(operand, list) else [operand]


_COMPARISONS = {"gt": operator.gt, "gte": operator.ge, "lt": operator.lt, "lte": operator.le}
_TEXT_TESTS: Mapping[str, Callable[[str, str], bool]] = {
    "contains": operator.contains,
    "startsWith": str.startswith,
    "endsWith": str.endswith,
}
_OPERATORS = ("eq", "neq", "in", *_COMPARISONS, *_TEXT_TESTS)


def _holds(fact: Any, name: str, operand: Any) -> bool:
    if name in _COMPARISONS:
        return bool(_COMPARISONS[name](fact, operand))
    if name in _TEXT_TESTS:
        return any(_TEXT_TESTS[name](fact, each) for each in _alternatives(operand))
    if name == "in":
        return any(_equals(fact, each) for each in operand)
    return _equals(fact, operand) == (name == "eq")


def _tests(entry: Mapping[str, Any]) -> list[tuple[str, str, Any]]:
    """(fact, operator, operand)"""
    wishes = ((f, w) for f, w in entry.get("match", {}).items() if not _is_remark(f))
    return [
        (f, *test)
        for f, w in wishes
        for test in (w.items() if isinstance(w, dict) else [("eq", w)])
    ]


def _is_remark(key: str) -> bool:
    return key.startswith(("_", "$"))


@dataclass(frozen=True)
class Decision:
    value: Any
    entry: int  # counted from 0
    reason: str


class Rules:
    def __init__(self, tables: Mapping[str, Any], source: str = "the rules") -> None:
        """They replace the defaults by name."""
        self._source, self.replaced = source, [name for name in tables if not _is_remark(name)]
        for name in self.replaced:
            self._check(name, tables[name])
        tables = {name: tables.get(name, default) for name, default in DEFAULTS.items()}
        self._tables = {n: [(_tests(e), e["value"]) for e in table] for n, table in tables.items()}

    @staticmethod
    def load(path: str | os.PathLike[str] | None) -> "Rules":
        if path is None:
            return Rules({})
        from stretto.base import documents  # pydantic is slow to import.

        tables = documents.load(Path(path).expanduser(), dict[str, Any], max_bytes=MAX_BYTES)
        return Rules(tables, str(path))

    def _error(self, where: str, fault: str) -> InputError:
        return InputError(f"{self._source}: {where} {fault}", "rules")

    def _require(self, where: str, what: str, name: Any, known: Any) -> None:
        if not isinstance(name, str) or name not in known:
            close = get_close_matches(str(name), list(known), n=1)
            hint = f"did you mean {close[0]!r}?" if close else f"there are {', '.join(known)}"
            raise self._error(where, f"has the unknown {what} {name!r:.60}; {hint}")

    def _check(self, name: str, table: Any) -> None:
        self._require("the file", "rule", name, DEFAULTS)
        if not (isinstance(table, list) and table):
            raise self._error(name, "must be a list of entries")
        for number, entry in enumerate(table):
            where = f"{name}[{number}]"
            if not (
                isinstance(entry, dict)
                and "value" in entry
                and isinstance(entry.get("match", {}), dict)
            ):
                raise self._error(
                    where, 'must be an object with a "value", and any "match" an object'
                )
            for key in (key for key in entry if not _is_remark(key)):
                self._require(where, "key", key, ("match", "value"))
            for fact in (key for key in entry.get("match", {}) if not _is_remark(key)):
                self._require(where, "fact", fact, FACTS)
            for test in _tests(entry):
                self._check_test(where, *test)
            self._value(name, number, entry["value"], None)

    def _check_test(self, where: str, fact: str, name: str, operand: Any) -> None:
        self._require(f"{where}.{fact}", "operator", name, _OPERATORS)
        if name in _COMPARISONS:
            is_sound = FACTS[fact] is int and type(operand) in (int, float)
        elif name in _TEXT_TESTS:
            is_sound = FACTS[fact] is str and all(type(x) is str for x in _alternatives(operand))
        else:
            is_sound = isinstance(operand, list) == (name == "in") and not isinstance(operand, dict)
        if not is_sound:
            raise self._error(f"{where}.{fact}", f"cannot be tested with {name} {operand!r:.60}")

    def _value(self, name: str, number: int, value: Any, facts: Mapping[str, Any] | None) -> Any:
        """Without facts, it is only checked."""
        where = f"{name}[{number}].value"
        match value:
            case {"context": fact} if len(value) == 1:
                self._require(where, "fact", fact, FACTS)
                if facts is None:
                    return None
                value = facts[fact]
            case {"template": str(text)} if len(value) == 1:
                for fact in re.findall(r"\{(\w+)\}", text):
                    self._require(where, "fact", fact, FACTS)
                if facts is None:
                    return None
                value = re.sub(r"\{(\w+)\}", lambda found: str(facts[found[1]]), text)
        meaning, is_valid = _VALUES[name]
        if not is_valid(value):
            raise self._error(where, f"must be {meaning}, not {json.dumps(value):.60}")
        return value

    def decide(self, name: str, facts: Mapping[str, Any]) -> Decision:
        failures: list[str] = []
        for number, (tests, value) in enumerate(self._tables[name]):
            failed = next((fact for fact, *test in tests if not _holds(facts[fact], *test)), None)
            if failed is None:
                held = ", ".join(
                    dict.fromkeys(f"{fact} is {json.dumps(facts[fact])}" for fact, *_ in tests)
                )
                reason = "; ".join([held or "it always matches", *failures])
                return Decision(self._value(name, number, value, facts), number, reason)
            failures.append(f"not {number}, as {failed} is {json.dumps(facts[failed])}")
        raise self._error(
            name,
            f"has no entry that matches ({'; '.join(failures):.200}); end it with an empty match",
        )

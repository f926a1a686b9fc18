"""Execution rules in Doppler's JSON form, which decide how work is submitted to a GPU.

A rule is a list of entries, and the first entry whose tests all hold gives the rule's value:

    {"maxBatchDecodeTokens": [{"match": {"numLayers": {"gte": 48}}, "value": 2}, {"value": null}]}

A test compares a fact, such as numLayers, with an operand. submit_rules.py supplies the facts.
"""

import json
import math
import operator
import os
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from stretto.base.errors import InputError

MAX_BYTES = 1 << 20

Facts = Mapping[str, Any]

FACTS: Mapping[str, type] = {
    "hasDevice": bool,
    "useGPU": bool,
    "debug": bool,
    "disableCommandBatching": bool,
    "gpuSamplingAvailable": bool,
    "disableMultiTokenDecode": bool,
    "isBdpaPagedLayout": bool,
    "finitenessFallbackWindowOpen": bool,
    "selfSpeculationEnabled": bool,
    "hasLinearAttentionLayers": bool,
    "hasHotVocabularyBatchDecode": bool,
    "hasRangeBackedPerLayerInputs": bool,
    "hasGpuSplitPerLayerInputs": bool,
    "kvLayout": str,
    "modelId": str,
    "activationDtype": str,
    "batchSize": int,
    "numLayers": int,
    "hiddenSize": int,
    "currentSeqLen": int,
    "maxDecodeTokens": int,
    "numTokens": int,
}

# The decisions of the built-in SubmitPolicy, as tables. A file replaces them by name.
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


@dataclass(frozen=True)
class _ValueKind:
    """The values that a rule may have."""

    description: str
    accepts: Callable[[Any], bool]


def _is_count(value: Any) -> bool:
    return type(value) is int and value > 0


_BOOLEAN = _ValueKind("true or false", lambda value: type(value) is bool)
_VALUE_KINDS = {
    "decodeRecorderEnabled": _BOOLEAN,
    "profileDecodeRecorderEnabled": _BOOLEAN,
    "batchDecodeEnabled": _BOOLEAN,
    "maxBatchDecodeTokens": _ValueKind(
        "a positive whole number or null", lambda value: value is None or _is_count(value)
    ),
    "prefillRecorderChunkLayers": _ValueKind("a positive whole number", _is_count),
    "finitenessFallbackActivationDtype": _ValueKind(
        '"f32" or "f16"', lambda value: value in ("f32", "f16")
    ),
}

_COMPARISONS = {"gt": operator.gt, "gte": operator.ge, "lt": operator.lt, "lte": operator.le}
_TEXT_TESTS: Mapping[str, Callable[[str, str], bool]] = {
    "contains": operator.contains,
    "startsWith": str.startswith,
    "endsWith": str.endswith,
}
_OPERATORS = ("eq", "neq", "in", *_COMPARISONS, *_TEXT_TESTS)
_FACT_IN_TEMPLATE = re.compile(r"\{(\w+)\}")


@dataclass(frozen=True)
class _Test:
    """One comparison of a fact with an operand."""

    fact: str
    operator: str
    operand: Any

    @property
    def _alternatives(self) -> list[Any]:
        return self.operand if isinstance(self.operand, list) else [self.operand]

    def is_well_typed(self) -> bool:
        if self.operator in _COMPARISONS:
            is_number = type(self.operand) is int or (
                type(self.operand) is float and not math.isnan(self.operand)
            )
            return FACTS[self.fact] is int and is_number
        if self.operator in _TEXT_TESTS:
            return FACTS[self.fact] is str and all(type(each) is str for each in self._alternatives)
        if self.operator == "in":
            return isinstance(self.operand, list)
        return not isinstance(self.operand, list | dict)

    def holds(self, facts: Facts) -> bool:
        value = facts[self.fact]
        if self.operator in _COMPARISONS:
            return bool(_COMPARISONS[self.operator](value, self.operand))
        if self.operator in _TEXT_TESTS:
            return any(_TEXT_TESTS[self.operator](value, each) for each in self._alternatives)
        is_equal = any(_strictly_equal(value, each) for each in self._alternatives)
        return not is_equal if self.operator == "neq" else is_equal


def _strictly_equal(one: Any, other: Any) -> bool:
    """Equality as in JSON, where true is not 1."""
    return isinstance(one, bool) == isinstance(other, bool) and bool(one == other)


@dataclass(frozen=True)
class _Entry:
    """An entry of a rule. Its value is a constant, {"context": FACT} or {"template": TEXT}."""

    tests: list[_Test]
    value: Any

    def facts_in_value(self) -> list[Any] | None:
        """The facts that the value is made of, or None if it is a constant."""
        match self.value:
            case {"context": fact} if len(self.value) == 1:
                return [fact]
            case {"template": str(text)} if len(self.value) == 1:
                return _FACT_IN_TEMPLATE.findall(text)
        return None

    def evaluate(self, facts: Facts) -> Any:
        if self.facts_in_value() is None:
            return self.value
        if "context" in self.value:
            return facts[self.value["context"]]
        return _FACT_IN_TEMPLATE.sub(lambda found: str(facts[found[1]]), self.value["template"])


@dataclass(frozen=True)
class Decision:
    """A rule's value, and for `stretto inspect` how it came about."""

    value: Any
    entry: int  # the index of the entry that matched
    reason: str


class Rules:
    """All rules, checked. `tables` replace the defaults by name, and `source` names their file."""

    def __init__(self, tables: Mapping[str, Any], source: str = "the rules") -> None:
        self._source = source
        given = _without_remarks(tables)
        self.replaced = list(given)
        for name in given:
            self._require_known("the file", "rule", name, DEFAULTS)
        self._entries = {
            name: self._parse_rule(name, table) for name, table in {**DEFAULTS, **given}.items()
        }

    @staticmethod
    def load(path: str | os.PathLike[str]) -> "Rules":
        from stretto.base import documents  # pydantic is slow to import.

        tables = documents.load(Path(path).expanduser(), dict[str, Any], max_bytes=MAX_BYTES)
        return Rules(tables, str(path))

    def decide(self, name: str, facts: Facts) -> Decision:
        def stated(fact: str) -> str:
            return f"{fact} is {json.dumps(facts[fact])}"

        misses: list[str] = []
        for index, entry in enumerate(self._entries[name]):
            failed = next((test for test in entry.tests if not test.holds(facts)), None)
            if failed:
                misses.append(f"not {index}, as {stated(failed.fact)}")
                continue
            value = entry.evaluate(facts)
            self._check_value(name, f"{name}[{index}]", value)
            held = ", ".join(dict.fromkeys(stated(test.fact) for test in entry.tests))
            return Decision(value, index, "; ".join([held or "it always matches", *misses]))
        fault = f"has no entry that matches ({'; '.join(misses):.200}); end it with an empty match"
        raise self._error(name, fault)

    def _parse_rule(self, name: str, table: Any) -> list[_Entry]:
        if not (isinstance(table, list) and table):
            raise self._error(name, "must be a list of entries")
        return [self._parse_entry(name, f"{name}[{i}]", data) for i, data in enumerate(table)]

    def _parse_entry(self, rule: str, where: str, data: Any) -> _Entry:
        has_value = isinstance(data, dict) and "value" in data
        if not (has_value and isinstance(data.get("match", {}), dict)):
            raise self._error(where, 'must be an object with a "value", and any "match" an object')
        for key in _without_remarks(data):
            self._require_known(where, "key", key, ("match", "value"))

        tests = []
        for fact, condition in _without_remarks(data.get("match", {})).items():
            self._require_known(where, "fact", fact, FACTS)
            tests += self._parse_condition(f"{where}.{fact}", fact, condition)
        entry = _Entry(tests, data["value"])
        used_facts = entry.facts_in_value()
        if used_facts is None:
            self._check_value(rule, where, entry.value)
        for fact in used_facts or ():
            self._require_known(f"{where}.value", "fact", fact, FACTS)
        return entry

    def _parse_condition(self, where: str, fact: str, condition: Any) -> list[_Test]:
        """A condition is an object of operators and operands, or a value that the fact equals."""
        operands = condition if isinstance(condition, dict) else {"eq": condition}
        tests = [_Test(fact, name, operand) for name, operand in operands.items()]
        for test in tests:
            self._require_known(where, "operator", test.operator, _OPERATORS)
            if not test.is_well_typed():
                fault = f"cannot be tested with {test.operator} {test.operand!r:.60}"
                raise self._error(where, fault)
        return tests

    def _check_value(self, rule: str, where: str, value: Any) -> None:
        kind = _VALUE_KINDS[rule]
        if not kind.accepts(value):
            fault = f"must be {kind.description}, not {json.dumps(value):.60}"
            raise self._error(f"{where}.value", fault)

    def _require_known(self, where: str, noun: str, name: Any, known: Collection[str]) -> None:
        if not isinstance(name, str) or name not in known:
            close = get_close_matches(str(name), list(known), n=1)
            hint = f"did you mean {close[0]!r}?" if close else f"choose from {', '.join(known)}"
            raise self._error(where, f"has the unknown {noun} {name!r:.60}; {hint}")

    def _error(self, where: str, fault: str) -> InputError:
        return InputError(f"{self._source}: {where} {fault}", "rules")


def _without_remarks(data: Mapping[str, Any]) -> dict[str, Any]:
    """Drop the keys that are comments or name a schema, such as _note and $schema."""
    return {key: value for key, value in data.items() if not key.startswith(("_", "$"))}

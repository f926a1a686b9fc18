"""How much of a string's or a number's schema llguidance can enforce, found by asking it."""

import json
from dataclasses import replace
from functools import lru_cache
from typing import Any

from stretto.text.schemas.patterns import without_assertions
from stretto.text.schemas.shapes import Option, Scalar, Shape, to_schema

# Of two values for one keyword, this picks the one that implies the other.
_TIGHTER = {
    "string": {"minLength": max, "maxLength": min},
    "number": {"minimum": max, "exclusiveMinimum": max, "maximum": min, "exclusiveMaximum": min},
}
_TIGHTER["integer"] = _TIGHTER["number"]
_LARGEST_EXACT_INTEGER = 2**53  # llguidance holds bounds as doubles.


def compile_error(option: Option) -> str:
    """Return llguidance's complaint about an option, or an empty string if it has none."""
    return _compile_error(json.dumps(to_schema((option,))))


@lru_cache(maxsize=1024)  # An agent sends the same tools with every request.
def _compile_error(schema: str) -> str:
    from llguidance import LLMatcher

    is_error, messages = LLMatcher.validate_grammar_with_warnings(f"start: %json {schema}")
    return messages[0][:200] if is_error else ""


def scalar_shape(type_name: str, parts: list[dict[str, Any]]) -> Shape:
    """Make the shape of a scalar that satisfies all of `parts`, less what cannot be enforced."""
    wanted = Scalar(type_name)
    for keyword, tighter in _TIGHTER.get(type_name, {}).items():
        values = [part[keyword] for part in parts if keyword in part]
        if values and abs(tighter(values)) <= _LARGEST_EXACT_INTEGER:
            wanted.bounds[keyword] = tighter(values)
    for part in parts:
        if type_name == "string":
            wanted.format = part.get("format", wanted.format)
            if "pattern" in part:
                wanted.patterns += (without_assertions(part["pattern"]),)
        elif type_name in _TIGHTER and "multipleOf" in part:
            wanted.bounds["multipleOf"] = part["multipleOf"]

    is_plain = not (wanted.bounds or wanted.patterns or wanted.format)
    error = "" if is_plain else compile_error(wanted)
    if "Unsatisfiable" in error:
        return ()
    return (_enforceable_part(wanted),) if error else (wanted,)


def _enforceable_part(wanted: Scalar) -> Scalar:
    """Add the keywords one at a time, and keep each one with which the scalar still compiles."""
    kept = Scalar(wanted.type, format=wanted.format)
    for pattern in wanted.patterns:
        trial = replace(kept, patterns=(*kept.patterns, pattern))
        kept = kept if compile_error(trial) else trial
    for keyword, value in wanted.bounds.items():
        trial = replace(kept, bounds={**kept.bounds, keyword: value})
        kept = kept if compile_error(trial) else trial
    return kept

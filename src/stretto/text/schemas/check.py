"""Checking a finished value against its whole schema, within a limit on time."""

import itertools
import json
import math
import re
import time
from collections.abc import Callable, Hashable, Iterator
from fractions import Fraction
from typing import Any

from stretto.text.schemas.document import Document, Schema
from stretto.text.schemas.patterns import FORMATS, compile_pattern

# A pattern that backtracks, or alternatives that refer to each other, can take exponential time.
MAX_CHECK_SECONDS = 2.0


class Checker:
    """Tests values against parts of one document.

    All of its tests share MAX_CHECK_SECONDS of the calling thread's processor time, and raise
    TimeoutError when that is spent.
    """

    def __init__(self, document: Document) -> None:
        self._document = document
        self._seconds_left = MAX_CHECK_SECONDS
        self._deadline = 0.0
        self._validator: Any = None

    def matches(self, pattern: str, text: str) -> bool:
        """Tell whether a pattern matches anywhere in the text."""
        return bool(self._timed(lambda: self._search(pattern, text)))

    def first_error(self, value: Any, schema: Schema) -> Any:
        """Return jsonschema's most telling error, or None if the value is valid."""
        from jsonschema.exceptions import best_match

        if self._validator is None:
            self._validator = self._new_validator()
        errors = self._validator.evolve(schema=schema).iter_errors(value)
        return self._timed(lambda: best_match(itertools.islice(errors, 1)))

    def _timed(self, work: Callable[[], Any]) -> Any:
        self._deadline = time.thread_time() + self._seconds_left
        try:
            return work()
        finally:
            self._seconds_left = self._deadline - time.thread_time()

    def _time_left(self) -> float:
        seconds = self._deadline - time.thread_time()
        if seconds <= 0:
            raise TimeoutError
        return seconds

    def _search(self, pattern: str, text: str) -> bool:
        compiled = compile_pattern(pattern)
        # `concurrent` releases the GIL, so the engine goes on while a slow pattern runs.
        return compiled.search(text, timeout=self._time_left(), concurrent=True) is not None

    def _new_validator(self) -> Any:
        from jsonschema import Draft202012Validator, ValidationError, validators
        from referencing import Registry

        def reference(validator: Any, target: str, value: Any, _: Schema) -> Iterator[Any]:
            yield from validator.descend(value, self._document.target(target))

        def pattern(_: Any, source: str, value: Any, __: Schema) -> Iterator[Any]:
            if isinstance(value, str) and not self._search(source, value):
                yield ValidationError(f"{value!r:.80} does not match {source!r}")

        def known_format(_: Any, name: str, value: Any, __: Schema) -> Iterator[Any]:
            if isinstance(value, str) and not self._search(FORMATS[name], value):
                yield ValidationError(f"{value!r:.80} is not in the format {name}")

        def multiple_of(validator: Any, step: float, value: Any, _: Schema) -> Iterator[Any]:
            if validator.is_type(value, "number") and not _is_multiple(value, step):
                yield ValidationError(f"{value!r} is not a multiple of {step}")

        def unique_items(_: Any, must_differ: bool, value: Any, __: Schema) -> Iterator[Any]:
            applies = must_differ and isinstance(value, list)
            if applies and len(set(map(identity_of, value))) < len(value):
                yield ValidationError("its items must all differ, and one is repeated")

        def with_deadline(keyword: Callable[..., Any]) -> Callable[..., Any]:
            def run(*arguments: Any) -> Any:
                self._time_left()
                return keyword(*arguments)

            return run

        keywords = {
            **Draft202012Validator.VALIDATORS,
            "$ref": reference,
            "pattern": pattern,
            "format": known_format,
            "multipleOf": multiple_of,
            "uniqueItems": unique_items,
        }
        timed = {name: with_deadline(keyword) for name, keyword in keywords.items()}
        validator_class = validators.extend(Draft202012Validator, timed)  # type: ignore[no-untyped-call]
        # An empty registry retrieves nothing, whereas the default one would use the network.
        return validator_class({"$defs": self._document.definitions}, registry=Registry())


def _is_multiple(value: float, step: float) -> bool:
    """Compare the numbers as they were written, since 0.07 / 0.01 is not whole in binary."""
    if isinstance(value, float) and not math.isfinite(value):
        return False
    return Fraction(str(value)) % Fraction(str(step)) == 0


def identity_of(value: Any) -> Hashable:
    """Make a key that is equal for equal JSON values: 1 equals 1.0, but neither equals true."""
    if isinstance(value, list | tuple):
        return tuple(map(identity_of, value))
    if isinstance(value, dict):
        return frozenset((name, identity_of(each)) for name, each in value.items())
    return (isinstance(value, bool), value)


def violation(document: Document, value: Any) -> str | None:
    """Describe where and how a value breaks a schema. Return None if it does not."""
    try:
        if document.has_key_patterns:
            document = _with_matched_keys(document, value)
        error = Checker(document).first_error(value, document.root)
    except TimeoutError:
        return f"checking it took over {MAX_CHECK_SECONDS:g} s; simplify the schema's patterns"
    except RecursionError:
        return "it is nested too deeply to check"
    if error is None:
        return None
    message = error.message
    if len(message) > 300:  # The value comes first in the message, and the reason last.
        message = f"{message[:100]} ... {message[-200:]}"
    return f"at {_spell_path(error.absolute_path):.300}, {message}"


def _with_matched_keys(document: Document, value: Any) -> Document:
    """Replace each pattern of `patternProperties` with a list of the value's keys that it matches.

    jsonschema runs those patterns with `re`, which cannot be interrupted.
    """
    keys: set[str] = set()
    unseen = [value]
    while unseen:
        part = unseen.pop()
        if isinstance(part, dict):
            keys.update(part)
            unseen += part.values()
        elif isinstance(part, list):
            unseen += part
    checker = Checker(document)
    numbers = itertools.count()  # in a comment, so that equal lists stay different keys

    def matched_keys(pattern: str) -> str:
        matched = [re.escape(key) for key in sorted(keys) if checker.matches(pattern, key)]
        return rf"(?#{next(numbers)})\A(?:{'|'.join(matched or ['(?!)'])})\Z"

    return Document(document.source, matched_keys)


def _spell_path(steps: Any) -> str:
    """Write a place in a value as JSONPath does, such as `$.people[2].name`."""
    spelled = (
        f".{step}" if str(step).isidentifier() else f"[{json.dumps(step, ensure_ascii=False)}]"
        for step in steps
    )
    return "$" + "".join(spelled)

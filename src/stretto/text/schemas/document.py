"""Reading a JSON schema of any draft into one spelling: that of 2020-12, without annotations."""

import math
from collections.abc import Callable
from typing import Any, TypeAlias
from urllib.parse import unquote

from stretto.base.nesting import MAX_NESTING, is_too_deep
from stretto.text.schemas.patterns import FORMATS, compile_pattern

Schema: TypeAlias = dict[str, Any] | bool

TYPES = ("null", "boolean", "integer", "number", "string", "array", "object")
BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")

_REFERENCES = ("$ref", "$dynamicRef", "$recursiveRef")
_LISTS_OF_SCHEMAS = ("allOf", "anyOf", "oneOf", "prefixItems")
_MAPS_OF_SCHEMAS = ("properties", "patternProperties", "dependentSchemas")
_SINGLE_SCHEMAS = (
    *("items", "contains", "unevaluatedItems"),
    *("additionalProperties", "propertyNames", "unevaluatedProperties"),
    *("not", "if", "then", "else"),
)
_COUNTS = (
    *("minLength", "maxLength", "minProperties", "maxProperties"),
    *("minItems", "maxItems", "minContains", "maxContains"),
)


class SchemaError(ValueError):
    """A schema is malformed, or no value can satisfy it."""

    def __init__(self, path: str, problem: str) -> None:
        super().__init__(f"{path:.300} {problem}")


class Document:
    """A schema whose keywords are all well formed, and whose references all lead somewhere.

    Each `$ref` becomes `#/$defs/N`, so no later step can be sent to another document.
    `respell_key_pattern` may replace the patterns of `patternProperties`.
    """

    def __init__(self, source: Any, respell_key_pattern: Callable[[str], str] = str) -> None:
        if is_too_deep(source):
            raise SchemaError("#", f"is nested more than {MAX_NESTING} levels deep")
        self.source = source
        self.definitions: dict[str, Schema] = {}
        self.has_key_patterns = False
        self._respell_key_pattern = respell_key_pattern
        self._paths: dict[int, str] = {}  # by the id of a schema that has been read
        self._numbers: dict[int, str] = {}  # of definitions, by the id of their source
        self._unread: list[tuple[Any, str, Any]] = []  # source, path and enclosing resource
        self._named: dict[str, Any] | None = None

        self.root = self._read(source, "#", source)
        while self._unread:
            target, path, resource = self._unread.pop()
            self.definitions[self._numbers[id(target)]] = self._read(target, path, resource)

    def target(self, reference: str) -> Schema:
        """Find the schema that one of this document's `$ref` values refers to."""
        return self.definitions[reference.removeprefix("#/$defs/")]

    def path_of(self, schema: Schema) -> str:
        """Say where one of this document's schemas stood in the source."""
        return self._paths.get(id(schema), "#")

    def _read(self, source: Any, path: str, resource: Any) -> Schema:
        if isinstance(source, bool):
            return source
        if not isinstance(source, dict):
            raise SchemaError(path, "must be a schema: an object, true or false")
        if isinstance(source.get("$id"), str) and not source["$id"].startswith("#"):
            resource = source

        schema: dict[str, Any] = {}
        for keyword, value in _modernised(source).items():
            place = f"{path}/{keyword}"
            if keyword in _REFERENCES:
                schema["$ref"] = self._refer(value, place, resource)
            elif keyword in _SINGLE_SCHEMAS:
                schema[keyword] = self._read(value, place, resource)
            elif keyword in _LISTS_OF_SCHEMAS:
                _expect(isinstance(value, list), place, "a list of schemas")
                schema[keyword] = [
                    self._read(each, f"{place}/{index}", resource)
                    for index, each in enumerate(value)
                ]
            elif keyword in _MAPS_OF_SCHEMAS:
                schema[keyword] = self._read_map(value, place, resource)
            else:
                schema |= _read_assertion(keyword, value, place)

        if key_patterns := schema.pop("patternProperties", None):
            self.has_key_patterns = True
            schema["patternProperties"] = {}
            for pattern, each in key_patterns.items():
                _check_pattern(pattern, f"{path}/patternProperties")
                schema["patternProperties"][self._respell_key_pattern(pattern)] = each
        self._paths[id(schema)] = path
        if source.get("nullable") is True:  # OpenAPI 3.0's spelling
            return {"anyOf": [schema, {"type": ["null"]}]}
        return schema

    def _read_map(self, source: Any, path: str, resource: Any) -> dict[str, Schema]:
        _expect(isinstance(source, dict), path, "an object whose values are schemas")
        return {name: self._read(each, f"{path}/{name}", resource) for name, each in source.items()}

    def _refer(self, reference: Any, path: str, resource: Any) -> str:
        """Give the target of a reference a number, and queue it to be read."""
        _expect(isinstance(reference, str), path, "a string")
        address, _, fragment = reference.partition("#")
        if address:
            resource = self._find_named(address)
        if fragment and not fragment.startswith("/"):
            target = self._find_named(f"#{fragment}") if resource is not None else None
        else:
            target = _follow_pointer(resource, fragment)
            if target is None and not address:  # Generators paste schemas in with their `$id`.
                resource = self.source
                target = _follow_pointer(resource, fragment)
        if target is None:
            raise SchemaError(
                path,
                f"refers to {reference!r:.200}, which is not in this schema; "
                "other documents are never fetched, so put it under $defs",
            )
        if id(target) not in self._numbers:
            self._numbers[id(target)] = str(len(self._numbers))
            self._unread.append((target, reference, resource))
        return f"#/$defs/{self._numbers[id(target)]}"

    def _find_named(self, name: str) -> Any:
        """Find a part of the source by its `$id`, or by `#` and its anchor."""
        if self._named is None:
            self._named = _named_parts(self.source)
        return self._named.get(name)


def _named_parts(source: Any) -> dict[str, Any]:
    named: dict[str, Any] = {}
    unseen = [source]
    while unseen:
        part = unseen.pop()
        if isinstance(part, list):
            unseen += part
        elif isinstance(part, dict):
            unseen += part.values()
            for keyword in ("$id", "id"):
                if isinstance(part.get(keyword), str):
                    address = part[keyword].removesuffix("#")
                    named[address] = part
                    named.setdefault(address.rpartition("/")[2], part)  # a relative address
            for keyword in ("$anchor", "$dynamicAnchor"):
                if isinstance(part.get(keyword), str):
                    named[f"#{part[keyword]}"] = part
    return named


def _follow_pointer(part: Any, pointer: str) -> Any:
    for step in pointer.split("/")[1:]:
        key = unquote(step).replace("~1", "/").replace("~0", "~")
        if isinstance(part, list):
            part = {str(index): each for index, each in enumerate(part)}
        part = part.get(key) if isinstance(part, dict) else None
    return part


def _modernised(source: dict[str, Any]) -> dict[str, Any]:
    """Respell the keywords of drafts 3 to 7, and leave out keywords that were written as null."""
    schema = {key: value for key, value in source.items() if value is not None or key == "const"}
    if isinstance(schema.get("items"), list):
        schema["prefixItems"] = schema.pop("items")
        if "additionalItems" in schema:
            schema["items"] = schema["additionalItems"]
    for bound, exclusive in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
        if isinstance(schema.get(exclusive), bool) and schema.pop(exclusive) and bound in schema:
            schema[exclusive] = schema.pop(bound)
    if isinstance(schema.get("dependencies"), dict):
        dependencies = schema["dependencies"].items()
        schema["dependentRequired"] = {k: v for k, v in dependencies if isinstance(v, list)}
        schema["dependentSchemas"] = {k: v for k, v in dependencies if not isinstance(v, list)}
    if isinstance(schema.get("required"), bool):  # Draft 3 marks the property itself.
        del schema["required"]
    if isinstance(schema.get("properties"), dict) and "required" not in schema:
        schema["required"] = [
            name
            for name, each in schema["properties"].items()
            if isinstance(each, dict) and each.get("required") is True
        ]
    return schema


def _read_assertion(keyword: str, value: Any, path: str) -> dict[str, Any]:
    """Check a keyword that holds no schema. An annotation or an unknown keyword gives nothing."""
    if keyword == "type":
        names = value if isinstance(value, list) else [value]
        if "any" in names:  # draft 3
            return {}
        value = [str(name).lower() for name in names]  # Google's tools write OBJECT and STRING.
        _expect(set(value) <= set(TYPES), path, f"one of {', '.join(TYPES)}")
    elif keyword in _COUNTS:
        _expect(_is_number(value) and value >= 0 and value % 1 == 0, path, "a whole number")
        value = int(value)
    elif keyword in BOUNDS:
        _expect(_is_number(value), path, "a finite number")
    elif keyword == "multipleOf":
        _expect(_is_number(value) and value > 0, path, "a positive number")
    elif keyword == "required":
        _expect(_is_list_of_names(value), path, "a list of names")
    elif keyword == "dependentRequired":
        is_valid = isinstance(value, dict) and all(map(_is_list_of_names, value.values()))
        _expect(is_valid, path, "an object whose values are lists of names")
    elif keyword == "enum":
        _expect(isinstance(value, list), path, "a list")
    elif keyword == "uniqueItems":
        _expect(isinstance(value, bool), path, "true or false")
    elif keyword == "pattern":
        _check_pattern(value, path)
    elif keyword == "format":
        if not (isinstance(value, str) and value in FORMATS):
            return {}
    elif keyword != "const":
        return {}
    return {keyword: value}


def _check_pattern(pattern: Any, path: str) -> None:
    _expect(isinstance(pattern, str), path, "a string")
    try:
        compile_pattern(pattern)
    except ValueError as error:
        raise SchemaError(path, f"is not a usable regular expression: {error!s:.200}") from None


def _is_number(value: Any) -> bool:
    return type(value) is int or (type(value) is float and math.isfinite(value))


def _is_list_of_names(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(name, str) for name in value)


def _expect(holds: bool, path: str, what: str) -> None:
    if not holds:
        raise SchemaError(path, f"must be {what}")

"""Reducing a schema to the shape that a grammar enforces.

A schema is first multiplied out into alternatives. Each is a list of parts that must all hold, from
the schema itself, its `$ref`, its `allOf`, and one branch of its `anyOf` and of its `oneOf`. The
parts of an alternative are then merged. An object is closed only after that merge, so that it keeps
the properties that any of its parts lists or requires.

Keywords that no grammar can express, such as `not` and `uniqueItems`, are left to the final check.
"""

import json
from typing import Any, TypeAlias

from stretto.text.schemas.check import Checker, identity_of
from stretto.text.schemas.document import BOUNDS, TYPES, Document, Schema, SchemaError
from stretto.text.schemas.patterns import one_of_names, without_assertions
from stretto.text.schemas.scalars import compile_error, scalar_shape
from stretto.text.schemas.shapes import (
    ANY,
    Array,
    Constants,
    Object,
    Scalar,
    Shape,
    is_string,
    types_of,
    union,
)

Parts: TypeAlias = list[dict[str, Any]]

# Whatever exceeds one of these limits is relaxed in the grammar, and left to the final check.
MAX_ALTERNATIVES = 256  # from multiplying two unions
MAX_DEPTH = 64  # of references and nested values, which keeps within Python's stack
MAX_COUNTED_ITEMS = 10_000  # llguidance writes a rule for each item up to a bound.
MAX_OPTIONAL_PROPERTIES = 1000  # A mask costs the square of their number.
# Merging can take exponential time, so its steps are limited in proportion to the schema's length.
STEPS_PER_CHARACTER = 8
MAX_STEPS = 200_000
# llguidance copies an object once for each optional property, to enforce "at least one of them".
_MAX_PROPERTIES_WITH_COUNTS = 32

# A schema without `type` is taken to have the types that its keywords apply to.
_TYPE_OF_KEYWORD = {
    **dict.fromkeys(("properties", "patternProperties", "additionalProperties"), "object"),
    **dict.fromkeys(("required", "propertyNames"), "object"),
    **dict.fromkeys(("items", "prefixItems", "minItems", "maxItems"), "array"),
    **dict.fromkeys(("pattern", "format", "minLength", "maxLength"), "string"),
    **dict.fromkeys((*BOUNDS, "multipleOf"), "number"),
}
_APPLICATORS = frozenset(("$ref", "allOf", "anyOf", "oneOf"))
_ALLOWS = "allows"  # a keyword of our own: schemas of properties that an object may also have


def shape_of(document: Document, *, only_objects: bool = False) -> Shape:
    """Find the shape of a document's values. Raise SchemaError if there can be no such value."""
    simplifier = _Simplifier(document)
    outer: Schema = {"type": ["object"]} if only_objects else True
    try:
        shape = simplifier.shape([outer, document.root], depth=0)
    except (_TooManyStepsError, TimeoutError, RecursionError):
        return (Object(others=ANY),) if only_objects else ANY
    if not shape:
        kind = "object" if only_objects else "value"
        raise SchemaError(simplifier.contradiction, f"cannot be satisfied by any {kind}")
    return shape


class _TooManyStepsError(Exception):
    """Merging has used up its steps."""


class _Simplifier:
    """Reduces one document's schemas to shapes, within a limit on the work of merging them."""

    def __init__(self, document: Document) -> None:
        self.contradiction = "#"  # the path of the latest schema that turned out to be impossible
        self._document = document
        self._checker = Checker(document)
        self._steps_left = min(STEPS_PER_CHARACTER * len(json.dumps(document.source)), MAX_STEPS)
        # Both caches hold on to the schemas whose ids are their keys.
        self._expanded: dict[int, tuple[Schema, list[Parts]]] = {}
        self._merged: dict[tuple[Any, ...], tuple[Parts, Shape]] = {}

    def shape(self, schemas: list[Schema], depth: int) -> Shape:
        """Find the shape of the values that satisfy all of these schemas."""
        if depth > MAX_DEPTH:
            return ANY
        alternatives: list[Parts] = [[]]
        for schema in schemas:
            alternatives = self._multiply(alternatives, self._expand(schema, depth=0))
        return union(*[self._merge(parts, depth) for parts in alternatives])

    def _count_steps(self, count: int) -> None:
        self._steps_left -= count
        if self._steps_left < 0:
            raise _TooManyStepsError

    def _expand(self, schema: Schema, depth: int) -> list[Parts]:
        """List the alternatives of one schema."""
        if isinstance(schema, bool):
            return [[]] if schema else []
        if id(schema) in self._expanded:
            return self._expanded[id(schema)][1]
        if depth > MAX_DEPTH:
            raise SchemaError(
                self._document.path_of(schema),
                f"leads through over {MAX_DEPTH} references without describing a value",
            )
        if schema.get("not") in ({}, True):  # zod's spelling of "never"
            return []

        def expand_each(schemas: list[Schema]) -> list[Parts]:
            return [parts for each in schemas for parts in self._expand(each, depth + 1)]

        own: Parts = [schema] if schema.keys() - _APPLICATORS else []
        conditional = [schema[keyword] for keyword in ("then", "else") if keyword in schema]
        conditional += schema.get("dependentSchemas", {}).values()
        conditional += [{"required": x} for x in schema.get("dependentRequired", {}).values()]
        if conditional:
            own.append(self._allowing(expand_each(conditional)))

        factors = [expand_each([each]) for each in schema.get("allOf", ())]
        factors += [expand_each(schema[key]) for key in ("anyOf", "oneOf") if key in schema]
        if "$ref" in schema:
            factors.insert(0, expand_each([self._document.target(schema["$ref"])]))
        # Properties come in the order in which the schema mentions them.
        position = len(factors) if _inherits_first(schema) else 0
        factors.insert(position, [own])
        alternatives: list[Parts] = [[]]
        for factor in factors:
            alternatives = self._multiply(alternatives, factor)
        self._expanded[id(schema)] = (schema, alternatives)
        return alternatives

    def _multiply(self, left: list[Parts], right: list[Parts]) -> list[Parts]:
        """List the alternatives of a value that must fit one of `left` and one of `right`."""
        if min(len(left), len(right)) > 1 and len(left) * len(right) > MAX_ALTERNATIVES:
            right = [[self._allowing(right)]]
        product = []
        for first in left:
            for second in right:
                self._count_steps(1 + (len(first) + len(second)) // 8)
                product.append(list({id(part): part for part in first + second}.values()))
        return product

    def _allowing(self, alternatives: list[Parts]) -> dict[str, Any]:
        """Make a part that enforces none of these alternatives, but admits their properties."""
        allowed: dict[str, list[Schema]] = {}
        for parts in alternatives:
            for part in parts:
                for name, schema in part.get("properties", {}).items():
                    allowed.setdefault(name, []).append(schema)
                for name, schemas in part.get(_ALLOWS, {}).items():
                    allowed.setdefault(name, []).extend(schemas)
                for name in part.get("required", ()):
                    allowed.setdefault(name, [])
                self._count_steps(1 + len(allowed))
        return {_ALLOWS: allowed}

    def _merge(self, parts: Parts, depth: int) -> Shape:
        """Find the shape of one alternative."""
        self._count_steps(1 + len(parts))
        types = _types(parts)
        if any("enum" in part or "const" in part for part in parts):
            shape = self._cached("enum", parts) or self._constants(parts)
        elif types is None:
            return ANY
        else:
            shape = union(*[self._of_type(name, parts, depth) for name in types])
        is_leaf = not {"array", "object"} & set(types or ())
        if not shape and is_leaf:
            self.contradiction = self._document.path_of(parts[-1])
        return shape

    def _cached(self, kind: str, parts: Parts) -> Shape | None:
        entry = self._merged.get((kind, *map(id, parts)))
        return entry[1] if entry else None

    def _remember(self, kind: str, parts: Parts, shape: Shape) -> Shape:
        self._merged[(kind, *map(id, parts))] = (parts, shape)
        return shape

    def _of_type(self, type_name: str, parts: Parts, depth: int) -> Shape:
        shape = self._cached(type_name, parts)
        if shape is not None:
            return shape
        # An array or object is remembered before it is filled, so that it can contain itself.
        if type_name == "array":
            array = Array()
            shape = self._remember(type_name, parts, (array,))
            is_possible = self._fill_array(array, parts, depth + 1)
        elif type_name == "object":
            option = Object()
            shape = self._remember(type_name, parts, (option,))
            is_possible = self._fill_object(option, parts, depth + 1)
        else:
            return self._remember(type_name, parts, scalar_shape(type_name, parts))
        return shape if is_possible else self._remember(type_name, parts, ())

    def _constants(self, parts: Parts) -> Shape:
        """Keep those values of `enum` and `const` that satisfy all the parts."""
        lists = [part["enum"] for part in parts if "enum" in part]
        lists += [[part["const"]] for part in parts if "const" in part]
        self._count_steps(sum(map(len, lists)) // 8)
        common = set.intersection(*(set(map(identity_of, each)) for each in lists))
        values = [value for value in lists[0] if identity_of(value) in common]
        for part in parts:
            if "type" in part:
                values = [value for value in values if types_of(value) & set(part["type"])]
            rest = {key: part[key] for key in part.keys() - {"type", "enum", "const", _ALLOWS}}
            if rest.keys() - _APPLICATORS and not self._document.has_key_patterns:
                values = [x for x in values if self._checker.first_error(x, rest) is None]

        strings = Constants([value for value in values if isinstance(value, str)])
        others = Constants([value for value in values if not isinstance(value, str)])
        shape: Shape = tuple(option for option in (strings, others) if option.values)
        if others.values and compile_error(others):  # such as a number that needs an exponent
            are_numbers = all("number" in types_of(value) for value in others.values)
            shape = union(shape[:-1], (Scalar("number"),) if are_numbers else ANY)
        return self._remember("enum", parts, shape)

    def _fill_array(self, array: Array, parts: Parts, depth: int) -> bool:
        """Merge the parts into `array`. Return whether any array can satisfy them."""
        least = max(part.get("minItems", 0) for part in parts)
        limits = [part["maxItems"] for part in parts if "maxItems" in part]
        for index in range(max(len(part.get("prefixItems", ())) for part in parts)):
            item = self.shape([_item_schema(part, index) for part in parts], depth)
            if not item:
                break
            array.prefix.append(item)
        else:
            schemas = [part.get("items", True) for part in parts]
            if not any("items" in part or "contains" in part for part in parts):
                schemas += [part.get("unevaluatedItems", True) for part in parts]
            array.items = self.shape(schemas, depth)
        if not array.items:
            limits.append(len(array.prefix))
        array.min_items = min(least, MAX_COUNTED_ITEMS)
        if limits and min(limits) <= MAX_COUNTED_ITEMS:
            array.max_items = min(limits)
        if limits and least > min(limits):
            self.contradiction = self._document.path_of(parts[-1])
            return False
        return True

    def _fill_object(self, option: Object, parts: Parts, depth: int) -> bool:
        """Merge the parts into `option`. Return whether any object can satisfy them."""
        required = [name for part in parts for name in part.get("required", ())]
        option.required = frozenset(required)
        declared = dict.fromkeys(name for part in parts for name in part.get("properties", ()))
        allowed: dict[str, list[Schema]] = {}
        for part in parts:
            for name, schemas in part.get(_ALLOWS, {}).items():
                allowed.setdefault(name, []).extend(schemas)
        key_shape = self.shape([part.get("propertyNames", True) for part in parts], depth)
        enumerated = _enumerated_names(key_shape)

        for name in dict.fromkeys([*declared, *required, *allowed, *(enumerated or ())]):
            schemas = [each for part in parts for each in self._property_schemas(part, name)]
            if name not in declared and allowed.get(name):
                schemas.append({"anyOf": allowed[name]})
            shape = self.shape(schemas, depth)
            if not shape and name in option.required:
                if False in schemas:
                    self.contradiction = f"{self._document.path_of(parts[-1])}/properties/{name}"
                return False
            option.properties[name] = shape

        least = max(part.get("minProperties", 0) for part in parts)
        if enumerated is None:
            self._fill_unlisted(option, parts, key_shape, least, depth)
        _relax_many_properties(option)
        most = min((part["maxProperties"] for part in parts if "maxProperties" in part), default=-1)
        _add_counts(option, least, most)
        return True

    def _property_schemas(self, part: dict[str, Any], name: str) -> list[Schema]:
        """List the schemas that one part applies to the property of this name."""
        self._count_steps(len(part.get("patternProperties", ())))
        schemas = [
            schema
            for pattern, schema in part.get("patternProperties", {}).items()
            if self._checker.matches(pattern, name)
        ]
        if name in part.get("properties", ()):
            schemas.insert(0, part["properties"][name])
        return schemas or [part.get("additionalProperties", True)]

    def _fill_unlisted(
        self, option: Object, parts: Parts, key_shape: Shape, least: int, depth: int
    ) -> None:
        """Decide which names an object may have besides the listed ones."""
        stated = [part["additionalProperties"] for part in parts if "additionalProperties" in part]
        stated = stated or [
            x["unevaluatedProperties"] for x in parts if "unevaluatedProperties" in x
        ]
        key_patterns = [item for x in parts for item in x.get("patternProperties", {}).items()]
        is_listed = bool(key_patterns) or any("properties" in part for part in parts)
        needs_more = not key_patterns and least > len(option.properties)
        if stated or needs_more or not is_listed:
            option.others = self.shape(stated, depth)
        for pattern, schema in key_patterns:
            option.key_patterns[without_assertions(pattern)] = self.shape([schema], depth)

        if option.others and not key_patterns and len(key_shape) == 1:
            key = key_shape[0]
            if isinstance(key, Scalar) and key.patterns:
                option.key_patterns = {key.patterns[0]: option.others}
                option.others = ()
        only_keys = Object(key_patterns=dict.fromkeys(option.key_patterns, ANY))
        if option.key_patterns and compile_error(only_keys):  # such as patterns that overlap
            option.others = option.unlisted
            option.key_patterns = {}


def _inherits_first(schema: dict[str, Any]) -> bool:
    """Tell whether a schema names its `$ref` or its `allOf` before its own properties."""
    keywords = (key for key in schema if key == "properties" or key in _APPLICATORS)
    return next(keywords, "properties") != "properties"


def _types(parts: Parts) -> list[str] | None:
    """List the types that all the parts admit. None means that they say nothing of it."""
    stated = [set(part["type"]) for part in parts if "type" in part]
    if not stated:
        implied = {_TYPE_OF_KEYWORD.get(keyword) for part in parts for keyword in part}
        return [name for name in TYPES if name in implied] or None
    common = set.intersection(*(x | {"integer"} if "number" in x else x for x in stated))
    if "number" in common:
        common.remove("integer")
    return [name for name in TYPES if name in common]


def _item_schema(part: dict[str, Any], index: int) -> Schema:
    prefix = part.get("prefixItems", ())
    schema: Schema = prefix[index] if index < len(prefix) else part.get("items", True)
    return schema


def _enumerated_names(key_shape: Shape) -> list[str] | None:
    """List the names that `propertyNames` admits, if it admits only constants."""
    constants = [option for option in key_shape if isinstance(option, Constants)]
    if len(constants) < len(key_shape):
        return None
    return [value for option in constants if is_string(option) for value in option.values]


def _relax_many_properties(option: Object) -> None:
    """Hold a very large object's optional properties only to their names."""
    optional = [name for name in option.properties if name not in option.required]
    if len(optional) <= MAX_OPTIONAL_PROPERTIES:
        return
    for name in optional:
        del option.properties[name]
    option.others = ANY if option.unlisted else ()
    option.key_patterns = {} if option.others else {one_of_names(optional): ANY}


def _add_counts(option: Object, least: int, most: int) -> None:
    """Bound the number of properties, if llguidance can. A `most` of -1 means no bound."""
    counts = {"minProperties": least} if least else {}
    if most >= 0:
        counts["maxProperties"] = most
    if not counts or len(option.properties) > _MAX_PROPERTIES_WITH_COUNTS:
        return
    if max(counts.values()) > MAX_COUNTED_ITEMS:
        return
    outline = Object(
        {name: ANY if shape else () for name, shape in option.properties.items()},
        option.required,
        others=ANY if option.unlisted else (),
        counts=counts,
    )
    if not compile_error(outline):
        option.counts = counts

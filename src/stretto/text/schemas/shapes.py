"""Shapes: the part of a schema that a grammar enforces, with no references or intersections left.

A shape is a tuple of options, one of which a value must fit. The empty shape admits no value.
Arrays and objects may contain themselves, so options are compared by identity.
"""

from dataclasses import dataclass, field
from typing import Any, TypeAlias

from stretto.text.schemas.document import Schema
from stretto.text.schemas.patterns import FORMATS, STANDARD_FORMATS


@dataclass(eq=False)
class Anything:
    """Any JSON value."""


@dataclass(eq=False)
class Constants:
    """One of these values."""

    values: list[Any]


@dataclass(eq=False)
class Scalar:
    """A string, number, integer, boolean or null."""

    type: str
    bounds: dict[str, Any] = field(default_factory=dict)  # keywords such as maxLength and minimum
    patterns: tuple[str, ...] = ()  # that a string must all match
    format: str = ""  # a key of FORMATS


@dataclass(eq=False)
class Array:
    """A list that starts with the shapes of `prefix` and goes on with `items`."""

    prefix: list["Shape"] = field(default_factory=list)
    items: "Shape" = ()
    min_items: int = 0
    max_items: int | None = None


@dataclass(eq=False)
class Object:
    """An object with its listed properties first, and then any that have other names."""

    properties: dict[str, "Shape"] = field(default_factory=dict)
    required: frozenset[str] = frozenset()
    key_patterns: dict[str, "Shape"] = field(default_factory=dict)  # for names that match them
    others: "Shape" = ()  # for all remaining names; the object is closed if this is empty
    counts: dict[str, int] = field(default_factory=dict)  # minProperties and maxProperties
    any_order: bool = False  # only for a tool's arguments; otherwise the order is the listed one

    @property
    def unlisted(self) -> "Shape":
        """The shape of a value whose name is not listed, whatever that name is."""
        return union(self.others, *self.key_patterns.values())


Option: TypeAlias = Anything | Constants | Scalar | Array | Object
Shape: TypeAlias = tuple[Option, ...]

ANY: Shape = (Anything(),)
ANY_OBJECT = Object(others=ANY)


def union(*shapes: Shape) -> Shape:
    """Make the shape that admits whatever one of these does."""
    options = tuple(dict.fromkeys(option for shape in shapes for option in shape))
    return ANY if ANY[0] in options else options


def outline(option: Option) -> Option:
    """Keep the names of an object's properties, and free their values. Free any other option."""
    if not isinstance(option, Object):
        return ANY[0]
    properties = {name: ANY for name, shape in option.properties.items() if shape}
    return Object(properties, option.required, others=ANY if option.unlisted else ())


def types_of(value: Any) -> set[str]:
    """Name the JSON types that a value has."""
    if isinstance(value, bool):
        return {"boolean"}
    if isinstance(value, int) or (isinstance(value, float) and value.is_integer()):
        return {"integer", "number"}
    names = {type(None): "null", float: "number", str: "string", dict: "object"}
    return {names.get(type(value), "array")}


def is_string(option: Option) -> bool:
    """Tell whether every value of an option is a string."""
    if isinstance(option, Constants):
        return all(isinstance(value, str) for value in option.values)
    return isinstance(option, Scalar) and option.type == "string"


def to_schema(shape: Shape) -> dict[str, Any]:
    """Write a shape as a JSON schema for llguidance, with only the definitions that it needs."""
    numbers: dict[Array | Object, int] = {}
    unwritten: list[Array | Object] = []

    def of_shape(shape: Shape) -> Schema:
        options = [of_option(option) for option in shape]
        if len(options) > 1:
            return {"anyOf": options}
        return options[0] if options else False

    def of_option(option: Option) -> Schema:
        if isinstance(option, Anything):
            return True
        if isinstance(option, Constants):
            return {"enum": option.values}
        if isinstance(option, Scalar):
            return _of_scalar(option)
        if option not in numbers:
            numbers[option] = len(numbers)
            unwritten.append(option)
        return {"$ref": f"#/$defs/{numbers[option]}"}

    def of_array(array: Array) -> Schema:
        schema: dict[str, Any] = {
            "type": "array",
            "items": of_shape(array.items),
            "minItems": array.min_items,
        }
        if array.prefix:
            schema["prefixItems"] = [of_shape(each) for each in array.prefix]
        if array.max_items is not None:
            schema["maxItems"] = array.max_items
        return schema

    def of_object(option: Object) -> Schema:
        schema = {
            "type": "object",
            "properties": {name: of_shape(each) for name, each in option.properties.items()},
            "required": [name for name in option.properties if name in option.required],
            "additionalProperties": of_shape(option.others),
            **option.counts,
        }
        if option.key_patterns:
            key_patterns = option.key_patterns.items()
            schema["patternProperties"] = {key: of_shape(each) for key, each in key_patterns}
        return schema

    root = of_shape(shape)
    definitions = {}
    while unwritten:
        option = unwritten.pop()
        schema = of_array(option) if isinstance(option, Array) else of_object(option)
        definitions[str(numbers[option])] = schema
    return {"allOf": [root], "$defs": definitions}


def _of_scalar(scalar: Scalar) -> Schema:
    schema = {"type": scalar.type, **scalar.bounds}
    patterns = list(scalar.patterns)
    if scalar.format in STANDARD_FORMATS:
        schema["format"] = scalar.format
    elif scalar.format:
        patterns.append(FORMATS[scalar.format])
    if patterns:
        schema["allOf"] = [{"type": "string", "pattern": pattern} for pattern in patterns]
    return schema

"""A tool that a model may call, and what a grammar holds the arguments of its calls to."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from stretto.text.lark import MAX_UNORDERED_MEMBERS
from stretto.text.schemas.document import Document, SchemaError
from stretto.text.schemas.shapes import ANY, ANY_OBJECT, Object, Shape, outline, union
from stretto.text.schemas.simplify import shape_of


@dataclass(frozen=True)
class Signature:
    """A tool's name, and the objects that its arguments may be. Most tools have one."""

    name: str
    options: tuple[Object, ...] = (ANY_OBJECT,)

    def names_only(self) -> "Signature":
        """Keep the names of the arguments, and free their values."""
        return replace(self, options=_objects(tuple(map(outline, self.options))))

    def in_any_order(self) -> "Signature":
        """Free the order of the arguments, unless all of them are required.

        A fixed order shuts out an optional argument once the model has written a later one. The
        values are freed as well, since objects inside them would have a fixed order too.
        """
        if all(
            each.properties and each.required >= each.properties.keys() for each in self.options
        ):
            return self
        options = self.names_only().options
        if any(each.others or len(each.properties) > MAX_UNORDERED_MEMBERS for each in options):
            return Signature(self.name)
        return replace(self, options=tuple(replace(each, any_order=True) for each in options))


def _objects(shape: Shape) -> tuple[Object, ...]:
    return tuple(option if isinstance(option, Object) else ANY_OBJECT for option in shape)


@dataclass(frozen=True)
class Tool:
    """A function that the client offers, with the JSON schema of its arguments."""

    name: str
    description: str = ""
    parameters: Mapping[str, Any] = field(default_factory=lambda: {"type": "object"})
    strict: bool = False  # whether every call must satisfy the whole schema

    def for_template(self) -> dict[str, Any]:
        """Describe the tool in OpenAI's form, which chat templates expect."""
        parameters = {"type": "object", "properties": {}, **self.parameters}
        function = {"name": self.name, "description": self.description, "parameters": parameters}
        return {"type": "function", "function": function}

    @cached_property
    def document(self) -> Document:
        """The schema of the arguments. Reading it raises SchemaError if it is malformed."""
        return Document(dict(self.parameters))

    @cached_property
    def _signature_or_error(self) -> Signature | SchemaError:
        try:
            return Signature(self.name, _objects(shape_of(self.document, only_objects=True)))
        except SchemaError as error:
            return error

    def signature(self) -> Signature:
        """Return what a grammar can enforce. Raise SchemaError if the schema is at fault."""
        if isinstance(self._signature_or_error, SchemaError):
            raise self._signature_or_error
        return self._signature_or_error

    def argument_shape(self, name: str) -> Shape:
        """Find the shape of one argument. It is ANY where the schema gives no answer."""
        if isinstance(self._signature_or_error, SchemaError):
            return ANY
        options = self._signature_or_error.options
        return union(*(each.properties.get(name, each.unlisted) for each in options)) or ANY

"""Running Jinja templates within limits on time and memory.

Jinja's own sandbox only hides Python's internals. Here every value that a template makes is also
measured (`sandbox_meter`), and an operation that could multiply a value's size in one go is
estimated before it runs (`sandbox_estimates`). This relies on Jinja's syntax tree and on the code
that it generates, which is why its version is capped.
"""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from datetime import datetime
from functools import partial, wraps
from typing import Any

import jinja2
import jinja2.ext
import jinja2.parser
import jinja2.runtime
import jinja2.sandbox
import jinja2.utils
import jinja2.visitor
from jinja2 import nodes

from stretto.base.errors import ModelError
from stretto.base.pacing import Pause, never_pause
from stretto.text import sandbox_estimates as estimates
from stretto.text.sandbox_meter import (
    ITEM_CHARACTERS,
    MAX_BITS,
    Meter,
    check_size,
    current_meter,
    limit_error,
)

MAX_SOURCE_CHARACTERS = 1 << 19

# Filters, globals and methods whose cost is hard to foresee, and that chat templates do not need.
_WITHHELD = frozenset(
    {"encode", "expandtabs", "fromkeys", "lipsum", "pprint", "striptags", "to_bytes", "translate"}
    | {"unescape", "urlencode", "urlize", "wordwrap"}
)
_SCOPE_KEYWORDS = ("_loop_vars", "_block_vars")  # Jinja's generated code adds these to calls.


class Template:
    """A compiled template. `name` is what errors call it."""

    def __init__(self, source: str, name: str) -> None:
        if len(source) > MAX_SOURCE_CHARACTERS:
            raise ModelError(f"{name} is longer than {MAX_SOURCE_CHARACTERS} characters")
        sandbox = _Sandbox()
        try:
            tree = _CheckInserter().visit(_QueueRewriter().visit(sandbox.parse(source)))
            self._compiled = sandbox.from_string(tree.set_environment(sandbox).set_lineno(1))
        except (
            jinja2.TemplateError,
            RecursionError,
            SyntaxError,
            ValueError,
            MemoryError,
        ) as error:
            raise ModelError(f"{name} does not parse: {error!s:.200}") from error

    def render(self, variables: Mapping[str, Any], pause: Pause = never_pause) -> str:
        """Render the template. Raise ModelError if it exceeds a limit."""
        token = current_meter.set(Meter(pause))
        try:
            return str(self._compiled.render(variables))
        finally:
            current_meter.reset(token)


# The checks that `_CheckInserter` puts into a template, as filters.


def _measured(value: Any) -> Any:
    """Check a value that the template has made."""
    meter = current_meter.get()
    meter.check_time()
    meter.measure(value)
    return value


def _timed(value: Any) -> Any:
    current_meter.get().check_time()
    return value


def _each_timed(items: Iterable[Any]) -> Iterator[Any]:
    """Check the time in every pass of a loop."""
    check_size(estimates.as_list(items))  # `loop.length` makes a list of the items.
    return map(_timed, items)


def _written(value: Any) -> str:
    """Count a piece of output."""
    meter = current_meter.get()
    meter.pieces += 1
    check_size(meter.pieces * ITEM_CHARACTERS)
    return value if isinstance(value, str) else _measured(str(value))


def _joined(pieces: Iterable[Any]) -> Any:
    """Concatenate pieces, after checking their total size."""
    return _measured("".join(current_meter.get().gather(map(str, pieces), overhead=0)))


_CHECKS = (_each_timed, _joined, _measured, _timed, _written)


class _QueueRewriter(jinja2.visitor.NodeTransformer):
    """Turns `append` and `pop(0)` on a namespace's list into assignments of a new list.

    Kimi's templates keep a queue so. A list itself never changes, since its size is remembered.
    """

    def visit_Assign(self, node: nodes.Assign) -> nodes.Node | list[nodes.Node]:
        match node.node:
            case nodes.Call(
                node=nodes.Getattr(
                    node=nodes.Getattr(node=nodes.Name() as space) as queue
                ) as method,
                args=[argument],
            ):
                pass
            case _:
                return node

        def items() -> nodes.Getattr:
            return nodes.Getattr(nodes.Name(space.name, "load"), queue.attr, "load")

        result: nodes.Expr
        changed: nodes.Expr
        if method.attr == "append":
            result = nodes.Const(None)
            changed = nodes.Add(items(), nodes.List([argument]))
        elif method.attr == "pop" and argument == nodes.Const(0):
            result = nodes.Getitem(items(), argument, "load")
            changed = nodes.Getitem(items(), nodes.Slice(nodes.Const(1), None, None), "load")
        else:
            return node
        member = nodes.NSRef(space.name, queue.attr)
        return [nodes.Assign(node.target, result), nodes.Assign(member, changed)]


class _CheckInserter(jinja2.visitor.NodeTransformer):
    """Adds a check to each construct that does not pass through the sandbox's own hooks."""

    def generic_visit(self, node: nodes.Node, *arguments: Any, **keywords: Any) -> nodes.Node:
        node = super().generic_visit(node)
        match node:
            case nodes.For():
                node.iter = _filtered(node.iter, "_each_timed")
            case nodes.Output():
                node.nodes = [_filtered(each, "_written") for each in node.nodes]
            case nodes.Operand() if not isinstance(node.expr, nodes.Const):
                node.expr = _filtered(node.expr, "_timed")
            case nodes.Call() | nodes.Filter() | nodes.Test() if node.dyn_args:
                node.dyn_args = _filtered(node.dyn_args, "list")
            case nodes.Concat():
                return _filtered(nodes.List(node.nodes), "_joined")
            case nodes.List() | nodes.Dict() | nodes.Tuple(ctx="load"):
                return _filtered(node, "_measured")
            case nodes.Getitem(arg=nodes.Slice()):
                return _filtered(node, "_measured")
        return node


def _filtered(node: nodes.Node, name: str) -> nodes.Filter:
    """Make the node for `node | name`."""
    return nodes.Filter(node, name, [], [], None, None)


class _Sandbox(jinja2.sandbox.ImmutableSandboxedEnvironment):
    """Jinja's sandbox, with every filter, test, call, look-up and operator metered."""

    intercepted_binops = frozenset(("+", "-", "*", "**", "%"))
    concat = staticmethod(_joined)

    def __init__(self) -> None:
        extensions = [jinja2.ext.loopcontrols, _GenerationTag]
        super().__init__(
            trim_blocks=True, lstrip_blocks=True, extensions=extensions, optimized=False
        )
        self.filters["tojson"] = _to_json
        self.filters = {
            name: _metered(function, estimates.FILTERS.get(name))
            for name, function in self.filters.items()
            if name not in _WITHHELD
        }
        self.filters |= {check.__name__: check for check in _CHECKS}
        self.tests = {
            name: _metered(test, estimates.TESTS.get(name)) for name, test in self.tests.items()
        }
        self.globals = {name: each for name, each in self.globals.items() if name not in _WITHHELD}
        self.globals |= {"namespace": _Namespace, "strftime_now": _strftime_now}

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        is_withheld = attr in _WITHHELD and callable(value)
        return not is_withheld and super().is_safe_attribute(obj, attr, value)

    def getitem(self, obj: Any, argument: Any) -> Any:
        return _looked_up(super().getitem(obj, argument))

    def getattr(self, obj: Any, attribute: str) -> Any:
        return _looked_up(super().getattr(obj, attribute))

    def call(self, context: Any, function: Any, /, *arguments: Any, **keywords: Any) -> Any:
        scopes = {key: keywords.pop(key) for key in _SCOPE_KEYWORDS if key in keywords}
        # A macro can collect its arguments in a list, so they are measured as one.
        current_meter.get().gather((*arguments, *keywords.values()), ITEM_CHARACTERS)
        method: Any = getattr(function, "__wrapped__", function)  # Jinja wraps `str.format`.
        subject = getattr(method, "__self__", None)
        estimate = None
        if isinstance(subject, str) and method.__name__ in estimates.STRING_METHODS:
            estimate = partial(estimates.STRING_METHODS[method.__name__], subject)
        call = partial(super().call, context, function, **scopes)
        return _run(call, estimate, arguments, keywords)

    def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
        if operator == "*":
            for items, times in ((left, right), (right, left)):
                if isinstance(items, Sized) and isinstance(times, int):
                    check_size(current_meter.get().measure(items) * times)
        elif operator == "%" and isinstance(left, str):
            values = right if isinstance(right, tuple) else (right,)
            check_size(estimates.percent_format(left, *values))
        elif operator == "**" and isinstance(right, int) and right > MAX_BITS:
            raise limit_error(f"made a number of more than {MAX_BITS} bits")
        return _measured(super().call_binop(context, operator, left, right))


def _looked_up(value: Any) -> Any:
    """Count an attribute or item that is read.

    A namespace is not measured as a whole, and one filter or format can read a long member of it
    many times. So an operation that has an estimate is also charged for all that it reads.
    """
    meter = current_meter.get()
    meter.check_time()
    if meter.looked_up is not None:
        meter.looked_up += ITEM_CHARACTERS + meter.measure(value)
        check_size(meter.looked_up)
    return value


def _metered(function: Any, estimate: estimates.Estimate | None) -> Any:
    """Wrap a filter or a test, so that it is estimated before it runs and measured afterwards."""
    # Jinja passes its context or environment to some functions, before the template's arguments.
    first = 1 if hasattr(function, "jinja_pass_arg") else 0

    @wraps(function)
    def metered(*arguments: Any, **keywords: Any) -> Any:
        return _run(partial(function, *arguments[:first]), estimate, arguments[first:], keywords)

    return metered


def _run(
    function: Callable[..., Any],
    estimate: estimates.Estimate | None,
    arguments: Sequence[Any],
    keywords: Mapping[str, Any],
) -> Any:
    """Call a function if its estimate is within the limit, and measure its result."""
    if not estimate:
        return _measured_result(function(*arguments, **keywords))
    meter = current_meter.get()
    arguments = [list(each) if _is_lazy(each) else each for each in arguments]
    check_size(estimate(*arguments, **keywords))
    meter.looked_up = 0
    result = _measured_result(function(*arguments, **keywords))
    meter.looked_up = None
    return result


def _is_lazy(value: Any) -> bool:
    return isinstance(value, Iterator) and not isinstance(value, jinja2.runtime.LoopContext)


def _measured_result(value: Any) -> Any:
    """Measure a result. A generator is run at once, since what it will make cannot be measured."""
    if _is_lazy(value):
        return iter(_measured(current_meter.get().gather(value, ITEM_CHARACTERS)))
    return _measured(value)


# What transformers gives chat templates besides Jinja's own features.


def _to_json(value: Any, **options: Any) -> str:
    """The `tojson` filter. Unlike Jinja's own, it does not escape HTML."""
    if _is_lazy(value):  # the result of a filter such as `map`
        value = list(value)
    encoder = json.JSONEncoder(**{"ensure_ascii": False, **options})
    if encoder.indent is None and "separators" not in options:
        return encoder.encode(value)
    # Indentation and separators can multiply the size, so the text is measured as it grows.
    check_size(ITEM_CHARACTERS * estimates.widest(encoder.indent))
    return "".join(current_meter.get().gather(encoder.iterencode(value), ITEM_CHARACTERS // 4))


def _strftime_now(format: str) -> str:
    check_size(estimates.percent_format(format))
    return datetime.now().strftime(format)


class _GenerationTag(jinja2.ext.Extension):
    """Training tools mark the assistant's part with this tag, which renders as its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class _Namespace(jinja2.utils.Namespace):
    """A namespace that does not print its members, which can change after it has been measured."""

    def __repr__(self) -> str:
        return "<Namespace>"

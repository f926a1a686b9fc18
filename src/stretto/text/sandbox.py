"""Jinja within limits of time and memory.

Jinja's own sandbox only hides Python's insides. Here every value that a template makes is also
measured, and whatever could multiply a value's size in one go is estimated before it runs.
"""

import json
import re
import string
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, MappingView, Sequence, Sized
from contextvars import ContextVar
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
from stretto.base.files import human_size

MAX_CHARACTERS = 32 << 20  # of any one value
MAX_BYTES = 256 << 20  # of all that are alive
MAX_SECONDS = 5.0
MAX_BITS = 1024
MAX_SOURCE = 1 << 19  # characters

_ITEM = 16  # the characters that a member of a list counts for, beside its own
_SHORT = 64  # A text below this length is paid for by what holds it.
_STEPS = 64  # of a search, that count as one character
# Their cost is hard to foresee, and chat templates have no use for them.
_WITHHELD = frozenset(
    {"encode", "expandtabs", "fromkeys", "lipsum", "pprint", "striptags", "to_bytes", "translate"}
    | {"unescape", "urlencode", "urlize", "wordwrap"}
)


def _excess(what: str) -> ModelError:
    return ModelError(f"the model's chat template {what}; replace it with --chat-template-file")


def _allow(characters: float) -> None:
    if characters > MAX_CHARACTERS:
        raise _excess(f"made more than {MAX_CHARACTERS} characters")


class _Meter:
    """What one rendering has spent."""

    def __init__(self) -> None:
        self._started, self._deadline = time.thread_time(), time.monotonic() + MAX_SECONDS
        self._known: dict[int, tuple[Any, int, int]] = {}  # by id: value, characters, bytes
        self._bytes, self._next_sweep, self.pieces = 0, 1 << 22, 0
        self.fetched: int | None = None  # characters that the call under way has looked up

    def check_time(self) -> None:
        """Only this thread's time counts, but that clock is slow to read."""
        if time.monotonic() > self._deadline:
            if (left := MAX_SECONDS - (time.thread_time() - self._started)) <= 0:
                raise _excess(f"ran for more than {MAX_SECONDS:.0f} s")
            self._deadline = time.monotonic() + left

    def measure(self, value: Any) -> int:
        """About the length of its text, in which a shared part stands as often as it is used."""
        if isinstance(value, str) and len(value) < _SHORT:
            return len(value)
        if isinstance(value, int):
            if value.bit_length() > MAX_BITS:
                raise _excess(f"made a number of more than {MAX_BITS} bits")
            return value.bit_length() // 3
        if known := self._known.get(id(value)):
            return known[1]
        if isinstance(value, str):
            size, held = len(value), sys.getsizeof(value)
        elif isinstance(value, list | tuple | dict | set | MappingView):
            parts: Any = [*value, *value.values()] if isinstance(value, dict) else value
            size = _ITEM * len(parts) + sum(map(self.measure, parts))
            size += size // 64  # Each level adds a share, so nesting cannot outgrow the C stack.
            held = _SHORT * (len(parts) + 2)
        else:
            return 0
        _allow(size)
        self.check_time()
        self._known[id(value)] = value, size, held
        self._bytes += held
        if self._bytes > self._next_sweep:
            self._sweep()
        return size

    def _sweep(self) -> None:
        """Forget what nobody else holds: the newest first, so a list goes before its members."""
        alone = (object(),)
        for key in reversed(list(self._known)):
            if sys.getrefcount(self._known[key][0]) <= sys.getrefcount(alone[0]):
                self._bytes -= self._known.pop(key)[2]
        if self._bytes > MAX_BYTES:
            raise _excess(f"needs more than {human_size(MAX_BYTES)} of memory")
        self._next_sweep = self._bytes + self._bytes // 2 + (1 << 22)


_meter: ContextVar[_Meter] = ContextVar("meter")  # Unset, it keeps Jinja from folding constants.


def _made(value: Any) -> Any:
    meter = _meter.get()
    meter.check_time()
    meter.measure(value)
    return value


def _timed(value: Any) -> Any:
    _meter.get().check_time()
    return value


def _fetched(value: Any) -> Any:
    """A filter or a format can look up one long member of a namespace again and again."""
    meter = _meter.get()
    meter.check_time()
    if meter.fetched is not None:
        meter.fetched += _ITEM + meter.measure(value)
        _allow(meter.fetched)
    return value


def _each_timed(items: Iterable[Any]) -> Iterator[Any]:
    _allow(_listed(items))  # `loop.length` makes a list of them.
    return map(_timed, items)


def _written(value: Any) -> str:
    meter = _meter.get()
    meter.pieces += 1
    _allow(meter.pieces * _ITEM)
    return value if isinstance(value, str) else _made(str(value))


def _gathered(items: Iterable[Any], overhead: int) -> list[Any]:
    meter, gathered, size = _meter.get(), [], 0
    for item in items:
        gathered.append(item)
        _allow(size := size + overhead + meter.measure(item))
        meter.check_time()
    return gathered


def _joined(pieces: Iterable[Any]) -> Any:
    return _made("".join(_gathered(map(str, pieces), 0)))


# Estimates of characters, from the subject of a filter or a method and its arguments.


def _widest(*values: Any) -> int:
    sizes = (abs(x) if isinstance(x, int) else len(x) for x in values if isinstance(x, int | str))
    return max(sizes, default=0)


def _listed(subject: Any, /, *arguments: Any, **keywords: Any) -> int:
    return _ITEM * len(subject) if isinstance(subject, str) else 0


def _padded(subject: Any, /, *arguments: Any, **keywords: Any) -> int:
    return _listed(subject) + _ITEM * _widest(*arguments, *keywords.values())


def _keyed(subject: Any, /, *arguments: Any, **keywords: Any) -> int:
    """Each item gets a key, which the arguments describe or stand in for."""
    items = len(subject) if isinstance(subject, Sized) else 0
    return _listed(subject) + (items + _ITEM) * _widest(*arguments, *keywords.values())


def _lines(text: str, keepends: Any = False) -> int:
    return _ITEM * (1 + sum(map(text.count, "\n\r\v\f\x1c\x1d\x1e\x85\u2028\u2029")))


def _indented(s: Any, width: Any = 4, *rest: Any, **keywords: Any) -> int:
    return _lines(str(s)) // _ITEM * (_ITEM + _widest(width))


def _searched(subject: Any, chars: Any = "", *rest: Any, **keywords: Any) -> int:
    return len(str(subject)) * _widest(chars) // _STEPS


def _split(text: str, sep: Any = None, maxsplit: int = -1) -> int:
    cuts = text.count(sep) if sep else len(text) // 2
    return _ITEM * (cuts if maxsplit < 0 else min(cuts, maxsplit)) + _searched(text, sep)


def _replaced(s: Any, old: Any, new: Any, count: Any = None) -> int:
    return str(s).count(str(old)) * len(str(new))


def _separated(value: Any, d: Any = "", attribute: Any = None) -> int:
    return _listed(value) + (len(value) - 1) * len(str(d)) if isinstance(value, Sized) else 0


def _separating(separator: str, items: Any) -> int:
    return _separated(items, separator)


def _summed(iterable: Any, attribute: Any = None, start: Any = 0) -> int:
    is_copied = isinstance(start, Sized)  # at each step
    return len(iterable) * _meter.get().measure([iterable, start]) // _STEPS if is_copied else 0


def _filled(fields: Iterable[str], *values: Any) -> int:
    """Each field may be as wide as the numbers in it say, and may show all the values."""
    each, size = _ITEM + _meter.get().measure(values), 0
    for field in fields:
        _allow(size := size + each + sum(int(n[:12]) for n in re.findall(r"[^\D0]\d*", field)))
    return size


def _printed(subject: Any, /, *arguments: Any, **keywords: Any) -> int:
    """The key in `%(key)9s` may hold anything, so a width is also sought after each bracket."""
    text = str(subject)
    fields = re.finditer(r"%[-#+_^ .\d]*|\)[-#+ .]*\d[-#+ .\d]*(?=\w)", text)
    starred = _widest(*(x for x in arguments if isinstance(x, int))) * text.count("*")
    return _filled((field[0] for field in fields), arguments, keywords) + starred


def _formatted(text: str, /, *arguments: Any, **keywords: Any) -> int:
    _allow(_ITEM * text.count("{"))
    fields = [spec or "" for _, name, spec, _ in string.Formatter().parse(text) if name is not None]
    if any("{" in field for field in fields):
        raise _excess("takes the width of a field from a value")
    return _filled(fields, arguments, keywords)


def _by_name(estimates: Mapping[str, Callable[..., int]]) -> dict[str, Callable[..., int]]:
    return {name: estimate for names, estimate in estimates.items() for name in names.split()}


_FILTERS = _by_name(
    {
        "batch center round slice": _padded,
        "format": _printed,
        "groupby max min sort unique": _keyed,
        "list title wordcount": _listed,
        "indent": _indented,
        "join": _separated,
        "replace": _replaced,
        "sum": _summed,
        "trim": _searched,
    }
)
_TESTS = _by_name({"divisibleby even odd": _printed})  # To a text, their `%` is formatting.
_TEXT_METHODS = _by_name(
    {
        "center ljust rjust zfill": _padded,
        "format format_map": _formatted,
        "join": _separating,
        "lstrip rfind rindex rpartition rstrip strip": _searched,
        "replace": _replaced,
        "rsplit split": _split,
        "splitlines": _lines,
    }
)


def _is_lazy(value: Any) -> bool:
    return isinstance(value, Iterator) and not isinstance(value, jinja2.runtime.LoopContext)


def _result(value: Any) -> Any:
    """A generator is run at once, since what it will make cannot be measured."""
    return iter(_made(_gathered(value, _ITEM))) if _is_lazy(value) else _made(value)


def _run(
    function: Callable[..., Any],
    estimate: Callable[..., int] | None,
    arguments: Sequence[Any],
    keywords: Mapping[str, Any],
) -> Any:
    if not estimate:
        return _result(function(*arguments, **keywords))
    meter, arguments = _meter.get(), [list(x) if _is_lazy(x) else x for x in arguments]
    _allow(estimate(*arguments, **keywords))
    meter.fetched = 0
    result = _result(function(*arguments, **keywords))
    meter.fetched = None
    return result


def _limited(function: Any, estimate: Callable[..., int] | None) -> Any:
    own = int(hasattr(function, "jinja_pass_arg"))  # Jinja's own first argument

    @wraps(function)
    def limited(*arguments: Any, **keywords: Any) -> Any:
        return _run(partial(function, *arguments[:own]), estimate, arguments[own:], keywords)

    return limited


def _to_json(value: Any, **options: Any) -> str:
    encoder = json.JSONEncoder(**{"ensure_ascii": False, **options})
    if encoder.indent is None and "separators" not in options:
        return encoder.encode(value)
    _allow(_ITEM * _widest(encoder.indent))
    return "".join(_gathered(encoder.iterencode(value), _ITEM // 4))


def _now(format: str) -> str:
    _allow(_printed(format))
    return datetime.now().strftime(format)


class _Namespace(jinja2.utils.Namespace):
    def __repr__(self) -> str:
        return "<Namespace>"  # It can change, so its members are not measured as a whole.


class _GenerationTag(jinja2.ext.Extension):
    """Training tools mark the assistant's part with this tag, which renders as its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class _Sandbox(jinja2.sandbox.ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset(("+", "-", "*", "**", "%"))
    concat = staticmethod(_joined)

    def __init__(self) -> None:
        extensions = [jinja2.ext.loopcontrols, _GenerationTag]
        super().__init__(
            trim_blocks=True, lstrip_blocks=True, extensions=extensions, optimized=False
        )
        self.filters = {
            name: _limited(function, _FILTERS.get(name))
            for name, function in (self.filters | {"tojson": _to_json}).items()
            if name not in _WITHHELD
        } | {each.__name__: each for each in (_each_timed, _joined, _made, _timed, _written)}
        self.tests = {name: _limited(test, _TESTS.get(name)) for name, test in self.tests.items()}
        self.globals = {name: each for name, each in self.globals.items() if name not in _WITHHELD}
        self.globals |= {"namespace": _Namespace, "strftime_now": _now}

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        is_withheld = attr in _WITHHELD and callable(value)
        return not is_withheld and super().is_safe_attribute(obj, attr, value)

    def getitem(self, obj: Any, argument: Any) -> Any:
        return _fetched(super().getitem(obj, argument))

    def getattr(self, obj: Any, attribute: str) -> Any:
        return _fetched(super().getattr(obj, attribute))

    def call(self, context: Any, function: Any, /, *arguments: Any, **keywords: Any) -> Any:
        scopes = {
            key: keywords.pop(key) for key in ("_loop_vars", "_block_vars") if key in keywords
        }
        _gathered((*arguments, *keywords.values()), _ITEM)  # A macro can gather them in a list.
        method: Any = getattr(function, "__wrapped__", function)
        subject, estimate = getattr(method, "__self__", None), None
        if isinstance(subject, str) and method.__name__ in _TEXT_METHODS:
            estimate = partial(_TEXT_METHODS[method.__name__], subject)
        return _run(
            partial(super().call, context, function, **scopes), estimate, arguments, keywords
        )

    def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
        if operator == "*":
            for items, times in ((left, right), (right, left)):
                if isinstance(items, Sized) and isinstance(times, int):
                    _allow(_meter.get().measure(items) * times)
        elif operator == "%" and isinstance(left, str):
            _allow(_printed(left, *(right if isinstance(right, tuple) else [right])))
        elif operator == "**" and isinstance(right, int) and right > MAX_BITS:
            raise _excess(f"made a number of more than {MAX_BITS} bits")
        return _made(super().call_binop(context, operator, left, right))


def _through(name: str, node: nodes.Node) -> nodes.Filter:
    return nodes.Filter(node, name, [], [], None, None)


class _Limiter(jinja2.visitor.NodeTransformer):
    """Sends what the sandbox does not see through a check."""

    def generic_visit(self, node: nodes.Node, *arguments: Any, **keywords: Any) -> nodes.Node:
        match node := super().generic_visit(node):
            case nodes.For():
                node.iter = _through("_each_timed", node.iter)
            case nodes.Output():
                node.nodes = [_through("_written", each) for each in node.nodes]
            case nodes.Operand() if not isinstance(node.expr, nodes.Const):
                node.expr = _through("_timed", node.expr)
            case nodes.Call() | nodes.Filter() | nodes.Test() if node.dyn_args:
                node.dyn_args = _through("list", node.dyn_args)
            case nodes.Concat():
                return _through("_joined", nodes.List(node.nodes))
            case nodes.List() | nodes.Dict() | nodes.Tuple(ctx="load"):
                return _through("_made", node)
            case nodes.Getitem(arg=nodes.Slice()):
                return _through("_made", node)
        return node


class Template:
    def __init__(self, source: str, name: str) -> None:
        if len(source) > MAX_SOURCE:
            raise ModelError(f"{name} is longer than {MAX_SOURCE} characters")
        sandbox = _Sandbox()
        try:
            tree = _Limiter().visit(sandbox.parse(source))
            self._compiled = sandbox.from_string(tree.set_environment(sandbox).set_lineno(1))
        except (
            jinja2.TemplateError,
            RecursionError,
            SyntaxError,
            ValueError,
            MemoryError,
        ) as error:
            raise ModelError(f"{name} does not parse: {error!s:.200}") from error

    def render(self, variables: Mapping[str, Any]) -> str:
        token = _meter.set(_Meter())
        try:
            return str(self._compiled.render(variables))
        finally:
            _meter.reset(token)

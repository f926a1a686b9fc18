"""Control flow at run time. Python's own `for` and `if` unroll and specialise while tracing."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import ParamSpec

from stretto.jit.module import current
from stretto.jit.values import Index, Pointer, Value, Var, emit, i64, index

P = ParamSpec("P")


def _branch(condition: Value, otherwise: str) -> None:
    """Go on in a new basic block if `condition` holds, and else jump to the label `otherwise`."""
    body = current().name("body")
    current().do(f"br {condition}, label %{body}, label %{otherwise}\n{body}:")


@contextmanager
def when(condition: Value) -> Iterator[None]:
    """An `if` at run time: the block's code runs only if the scalar `condition` holds."""
    after = current().name("after")
    _branch(condition, after)
    yield
    current().do(f"br label %{after}\n{after}:")


@contextmanager
def while_(condition: Callable[[], Value], *, may_unroll: bool = True) -> Iterator[None]:
    """A `while` at run time. `condition` is called once, to emit the test.

    LLVM unrolls no loop, but NVIDIA's assembler does unless `may_unroll` is off.
    """
    test = current().name("test")
    after = current().name("after")
    current().do(f"br label %{test}\n{test}:")
    _branch(condition(), after)
    yield
    hint = ""
    if not may_unroll:
        node = current().name("!")
        current().declare(f'{node} = distinct !{{{node}, !{{!"llvm.loop.unroll.disable"}}}}')
        hint = f", !llvm.loop {node}"
    current().do(f"br label %{test}{hint}\n{after}:")


def loop(first: Index, stop: Index | None = None, step: int = 1) -> Iterator[Value]:
    """Like `range`, but the body is traced once and repeats at run time."""
    if stop is None:
        first, stop = 0, first
    counter = Var(index(first).to(i64))
    limit = index(stop).to(i64)
    with while_(lambda: counter < limit):
        yield counter.get()
        counter += step


def cases(value: Value, options: Iterable[int]) -> Iterator[int]:
    """Trace the body once for each option; only the one that equals `value` runs."""
    for option in options:
        with when(value.equals(option)):
            yield option


def subroutine(body: Callable[P, None]) -> Callable[P, None]:
    """Emit `body` as a function of its own, once for each set of constant arguments.

    Values and pointers are passed at run time. A hot loop in a subroutine has all the registers.
    """

    def parameter(argument: object, number: int) -> object:
        if isinstance(argument, Value):
            return Value(argument.type, argument.lanes, f"%p{number}")
        return Pointer(argument.type, f"%p{number}") if isinstance(argument, Pointer) else argument

    @wraps(body)
    def call(*arguments: P.args, **keywords: P.kwargs) -> None:
        module = current()
        inner = [parameter(argument, number) for number, argument in enumerate(arguments)]
        key: Hashable = (body, *(str(a) if isinstance(a, Value) else a for a in inner))
        if key not in module.subroutines:
            name = module.name(body.__name__)
            module.subroutines[key] = name
            with module.function(name, _passed(inner), exported=False):
                body(*inner, **keywords)  # type: ignore[arg-type]
        module.do(f"call void @{module.subroutines[key]}({', '.join(_passed(arguments))})")

    return call


def call_address(function: Value, *arguments: Value | Pointer) -> None:
    """Call a C function and ignore its result."""
    current().do(f"call void {Pointer.at(function, i64).name}({', '.join(_passed(arguments))})")


def call_for_integer(function: Value, *arguments: Value | Pointer) -> Value:
    """Call a C function that returns 64 bits."""
    callee = Pointer.at(function, i64).name
    return emit(i64, 1, f"call i64 {callee}({', '.join(_passed(arguments))})")


def _passed(arguments: Iterable[object]) -> list[str]:
    """The IR of the arguments that exist at run time."""
    return [str(argument) for argument in arguments if isinstance(argument, Value | Pointer)]

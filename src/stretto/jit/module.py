"""The LLVM module that a trace writes, as text."""

from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from itertools import count

from stretto.jit.targets import Target

_active: ContextVar["Module"] = ContextVar("module")


# Windows grows a stack only through its guard page, so LLVM calls this with a large frame's size
# in rax. It touches the frame a page at a time and keeps every register.
_STACK_PROBE = (
    'module asm ".text; __chkstk: push %rcx; push %rax; lea 24(%rsp), %rcx; '
    "1: sub $4096, %rcx; test %rcx, (%rcx); sub $4096, %rax; ja 1b; "
    'pop %rax; pop %rcx; ret"'
)


@dataclass
class _Body:
    """The instructions of one function."""

    variables: list[str] = field(default_factory=list)  # first, so that they become registers
    lines: list[str] = field(default_factory=list)


class Module:
    """The IR of one kernel and its subroutines, which grows while the kernel is traced."""

    exported_as = ""  # the calling convention of the kernel's own function

    def __init__(self, target: Target) -> None:
        self.target = target
        self.subroutines: dict[Hashable, str] = {}
        self._declarations: dict[str, None] = {}
        self._functions: list[str] = []
        self._body = _Body()
        self._serial = count()

    @contextmanager
    def function(self, name: str, parameters: Sequence[str], *, exported: bool) -> Iterator[None]:
        """Within the block, the vector language writes the body of this function."""
        outer = self._body
        self._body = _Body()
        token = _active.set(self)
        try:
            yield
        finally:
            _active.reset(token)
        linkage = self.exported_as if exported else "internal "
        header = f"define {linkage}void @{name}({', '.join(parameters)}) #0 {{"
        lines = [header, *self._body.variables, *self._body.lines, "ret void", "}"]
        self._functions.append("\n".join(lines))
        self._body = outer

    def name(self, stem: str) -> str:
        """A name that nothing else in the module has."""
        return f"{stem}{next(self._serial)}"

    def do(self, instruction: str) -> None:
        """Append an instruction that has no result."""
        self._body.lines.append(instruction)

    def compute(self, instruction: str) -> str:
        """Append an instruction, and return the name of its result."""
        result = self.name("%v")
        self.do(f"{result} = {instruction}")
        return result

    def variable(self, ir_type: str) -> str:
        """Reserve a stack slot, and return its name."""
        slot = self.name("%s")
        self._body.variables.append(f"{slot} = alloca {ir_type}")
        return slot

    def declare(self, declaration: str) -> None:
        """Add a global declaration, unless the module has it already."""
        self._declarations[declaration] = None

    def alignment(self, size: int) -> int:
        """The alignment that a load or store of `size` bytes may rely on."""
        return 1

    def text(self) -> str:
        bits = self.target.lanes * 32
        # "no-builtins" keeps LLVM from turning a loop into a call to the C library.
        attributes = (
            f'attributes #0 = {{ nounwind noinline "no-builtins" '
            f'"prefer-vector-width"="{bits}" "min-legal-vector-width"="{bits}" }}'
        )
        triple = f'target triple = "{self.target.triple}"'
        needs_probe = self.target.is_x86 and "windows" in self.target.triple
        probe = [_STACK_PROBE] if needs_probe else []
        return "\n".join([triple, *probe, *self._declarations, *self._functions, attributes])


def current() -> Module:
    """The module of the kernel that is being traced."""
    return _active.get()


def target() -> Target:
    """The target of the kernel that is being traced."""
    return current().target

"""The small template language in which the kernels' WGSL is written."""

import re
from string import Template

_UNROLLED_LINE = re.compile(r"each\(([\d, ]+)\) (.*)")


def wgsl(template: str, **values: object) -> str:
    """Replace each `$name` by its value, and unroll each line behind `each(N)` or `each(N, M)`."""

    def unroll(found: re.Match[str]) -> str:
        counts = map(int, found[1].split(","))
        return each(found[2], *counts)

    return _UNROLLED_LINE.sub(unroll, Template(template).substitute(values))


def each(line: str, outer_count: int, inner_count: int = 1) -> str:
    """Copies of the line, in which `@` is the outer index and `#` is the inner one."""
    return "\n".join(
        line.replace("@", str(outer)).replace("#", str(inner))
        for outer in range(outer_count)
        for inner in range(inner_count)
    )


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)

"""Where a step's time goes: each kind of op, beside the least that the machine's limits allow."""

import statistics
import time
from collections import Counter, defaultdict
from typing import Any

from stretto.backends.layout.pages import page_layout
from stretto.base.errors import InputError
from stretto.bench.speed import Test, matrices
from stretto.graph.attention import Attention
from stretto.graph.experts import Experts
from stretto.graph.program import Timed
from stretto.graph.sampling import SamplingParams
from stretto.graph.step import PAGE, Span, pages_for
from stretto.runtime.model import Model

_SECONDS, _LEAST_RUNS = 1.0, 3


def _work(model: Model, rows: int, position: int) -> Counter[str]:
    """Bytes for one row, and operations for many. Attention's floats have no limit here."""
    work = Counter[str]()
    for op, count, matrix in matrices(model.plan.graph):
        products = 2 * matrix.rows * matrix.columns * (1 if op.only_logits_rows else rows)
        work["Experts" if isinstance(op, Experts) else "Linear"] += count * (
            products if rows > 1 else matrix.size
        )
    for op in model.plan.graph.ops:
        if isinstance(op, Attention) and rows == 1:
            seen = min(position + 1, op.reach or op.cache.window or position + 1)
            work["Attention"] += seen * page_layout(op.cache, is_packed=True).layer_bytes // PAGE
    return work


def profile(model: Model, test: Test, limit: float = 0) -> list[dict[str, Any]]:
    """Of the test's first step of a prompt, or its middle one of an answer; the slowest first.

    `limit` is the read bandwidth, or for a prompt the peak. It overwrites the prefix cache's pages.
    """
    limits, (program, *others) = (
        model.plan.limits,
        model.programs.on_gpu or model.programs.on_cpu or [None],
    )
    if (
        not program
        or others
        or program is not model.program
        or model.plan.slots < model.plan.experts
    ):
        raise InputError("--profile needs the whole model, with all its experts, on one device")
    rows, position = min(test.prompt, limits.rows) or 1, test.depth + test.generated // 2
    pages = {
        w: [n % size for n in range(pages_for(limits.context))] for w, size in limits.pages.items()
    }
    tokens = [token * 7919 % model.tokenizer.size for token in range(1, rows + 1)]
    step = [
        Span(
            tokens,
            position,
            pages,
            {rows - 1: SamplingParams(top_k=40, top_p=0.95, temperature=0.8)},
        )
    ]
    runs, started = list[list[Timed]](), time.perf_counter()
    while len(runs) < _LEAST_RUNS or time.perf_counter() - started < _SECONDS:
        runs.append(program.profile(step))
    kinds: dict[str, list[Timed]] = defaultdict(list)
    for job in zip(*runs, strict=True):
        if job[0].tiles:
            kinds[job[0].kind].append(
                job[0]._replace(seconds=statistics.median(t.seconds for t in job))
            )
    work, total = (
        _work(model, rows, position),
        sum(t.seconds for each in kinds.values() for t in each),
    )
    found: list[dict[str, Any]] = [
        {
            "op": kind,
            "jobs": len(timed),
            "least_tiles": min(each.tiles for each in timed),
            "ms": 1000 * sum(each.seconds for each in timed),
            "share": sum(each.seconds for each in timed) / total,
            "limit_ms": 1000 * work[kind] / limit if limit and work[kind] else None,
        }
        for kind, timed in kinds.items()
    ]
    return sorted(found, key=lambda row: -row["ms"])

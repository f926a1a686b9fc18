"""Where a step's time goes: each kind of op, beside the least time that the machine allows it."""

import statistics
import time
from collections import Counter, defaultdict
from typing import Any

from stretto.backends.layout.pages import page_layout
from stretto.base.errors import InputError
from stretto.bench.speed import Test, matrices
from stretto.graph.attention import Attention
from stretto.graph.experts import Experts
from stretto.graph.program import JobTiming
from stretto.graph.sampling import SamplingParams
from stretto.graph.step import PAGE, Span, first_visible, pages_for
from stretto.runtime.model import Model

_MIN_SECONDS = 1.0
_MIN_RUNS = 3
_TOKEN_STRIDE = 7919  # a prime, which scatters the step's tokens over the vocabulary


def profile(model: Model, test: Test, limit: float = 0) -> list[dict[str, Any]]:
    """Time each kind of op in the test's first prefill step or middle decode step, slowest first.

    `limit` is the peak operations a second for prefill, or the read bandwidth for decode. The step
    overwrites pages of the KV cache, so no cached prefix is valid afterwards.
    """
    rows = min(test.n_prompt, model.plan.limits.rows) or 1
    position = test.n_depth + test.n_gen // 2
    jobs = _median_jobs(model, _span(model, rows, position))
    jobs_by_kind: dict[str, list[JobTiming]] = defaultdict(list)
    for job in jobs:
        jobs_by_kind[job.kind].append(job)
    total_seconds = sum(job.seconds for job in jobs)
    work = _work(model, rows, position)
    table: list[dict[str, Any]] = []
    for kind, same_kind in jobs_by_kind.items():
        seconds = sum(job.seconds for job in same_kind)
        table.append(
            {
                "op": kind,
                "jobs": len(same_kind),
                "least_tiles": min(job.tiles for job in same_kind),
                "ms": 1000 * seconds,
                "share": seconds / total_seconds,
                "limit_ms": 1000 * work[kind] / limit if limit and work[kind] else None,
            }
        )
    return sorted(table, key=lambda row: -row["ms"])


def _span(model: Model, rows: int, position: int) -> Span:
    """Make up `rows` tokens of one sequence at `position`, with a sample after the last."""
    limits = model.plan.limits
    pages = {
        kind: [number % pool_size for number in range(pages_for(limits.context))]
        for kind, pool_size in limits.pages.items()
    }
    tokens = [row * _TOKEN_STRIDE % model.tokenizer.size for row in range(1, rows + 1)]
    sampling = SamplingParams(top_k=40, top_p=0.95, temperature=0.8)
    return Span(tokens, position, pages, {rows - 1: sampling})


def _median_jobs(model: Model, span: Span) -> list[JobTiming]:
    """Run a step repeatedly, and return each job that had work with its median time."""
    programs = model.programs.on_gpu or model.programs.on_cpu
    holds_all_experts = model.plan.slots >= model.plan.experts
    if len(programs) != 1 or programs[0] is not model.program or not holds_all_experts:
        raise InputError("--profile needs the whole model, with all its experts, on one device")
    runs: list[list[JobTiming]] = []
    started = time.perf_counter()
    while len(runs) < _MIN_RUNS or time.perf_counter() - started < _MIN_SECONDS:
        runs.append(programs[0].profile([span]))
    return [
        samples[0]._replace(seconds=statistics.median(sample.seconds for sample in samples))
        for samples in zip(*runs, strict=True)
        if samples[0].tiles
    ]


def _work(model: Model, rows: int, position: int) -> Counter[str]:
    """The work of each kind of op: bytes read in decode, or operations in prefill.

    Attention is left out of prefill, because the measured peak is not that of float arithmetic.
    """
    is_decode = rows == 1
    work: Counter[str] = Counter()
    for op, count, matrix in matrices(model.plan.graph):
        op_rows = 1 if op.only_logits_rows else rows
        amount = matrix.size if is_decode else 2 * matrix.rows * matrix.columns * op_rows
        work["Experts" if isinstance(op, Experts) else "Linear"] += count * amount
    for op in model.plan.graph.ops:
        if is_decode and isinstance(op, Attention):
            window = op.lossy_window or op.cache.window
            visible = position + 1 - first_visible(position, window, op.is_chunked)
            page_bytes = page_layout(op.cache, is_packed=True).layer_bytes
            work["Attention"] += visible * page_bytes // PAGE
    return work

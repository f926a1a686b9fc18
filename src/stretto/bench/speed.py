"""Timing the engine as llama-bench times llama.cpp, with the same fields in each result."""

import random
import statistics
import time
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

import stretto
from stretto.backends.gpu.backend import GpuLimits, gpu_backend_of
from stretto.base import machine
from stretto.base.options import Options
from stretto.bench.limits import MachineLimits
from stretto.bench.peer import Peer, cache_types
from stretto.engine.request import Request, Timings
from stretto.formats.model_file import Tensor
from stretto.graph.experts import Experts
from stretto.graph.ops import HeadLinear, Linear, Op
from stretto.graph.program import Graph
from stretto.models import describe
from stretto.runtime.model import Model

REPORT_VERSION = 1


@dataclass(frozen=True)
class Test:
    """Read `prompt` tokens or generate `generated`, after `depth` that are already in the cache."""

    prompt: int
    generated: int
    depth: int

    @property
    def name(self) -> str:
        name = f"pp{self.prompt}" if self.prompt else f"tg{self.generated}"
        return f"{name} @ d{self.depth}" if self.depth else name

    @property
    def context(self) -> int:
        return self.depth + self.prompt + self.generated + 2


def _complete(model: Model, prompt: list[int], tokens: int, *, cached: bool) -> Timings:
    options = Options(max_tokens=tokens, ignore_eos=True, cache_prompt=cached, seed=0)
    return model.engine.complete(Request(prompt, options)).timings


def tokens_per_second(model: Model, test: Test, rng: random.Random) -> float:
    """One run through scheduler, sampler and detokeniser, on random tokens."""
    tokens = [rng.randrange(model.tokenizer.size) for _ in range(test.depth + test.prompt + 1)]
    if test.generated:
        return _complete(model, tokens, test.generated + 1, cached=False).predicted_per_second
    if test.depth:  # The cache supplies the depth's whole pages, and nothing that is timed.
        _complete(model, tokens[: test.depth], 1, cached=True)
    return _complete(model, tokens[:-1], 1, cached=bool(test.depth)).prompt_per_second


def limits_of(model: Model) -> MachineLimits | GpuLimits:
    plan = model.plan
    if plan.gpu:
        return gpu_backend_of(plan.gpu).open_limits(plan.gpu)
    return MachineLimits(plan.target, plan.threads)


def measure(
    model: Model, test: Test, repetitions: int, limits: MachineLimits | GpuLimits, peer: Peer | None
) -> dict[str, Any]:
    """Runs alternate with the peer's and with the limit's, so that all meet the same noise."""
    rng = random.Random(time.time_ns())
    limit = limits.peak if test.prompt else limits.read_bandwidth
    tokens_per_second(model, Test(min(test.prompt, 512), min(test.generated, 8), 0), rng)
    ours, theirs, ceilings = [], [], []
    for _ in range(repetitions):
        ceilings.append(limit())
        ours.append(tokens_per_second(model, test, rng))
        ceilings.append(limit())
        if peer:
            theirs.append(peer.tokens_per_second(model, test.prompt, test.generated, test.depth))
    median = statistics.median(ours)
    result = _llama_bench_fields(model, test, ours) | {"median_ts": median}
    result |= share_of_limit(model, test, median, statistics.median(ceilings))
    if model.plan.slots < model.plan.experts:
        result["expert_hit_rate"] = model.program.traffic.hit_rate
    if peer:
        result |= {"peer": str(peer.path), "peer_samples_ts": theirs}
        result["peer_type_k"], result["peer_type_v"] = cache_types(model.settings.lossy)
        result |= {
            "peer_ts": statistics.median(theirs),
            "ratio": median / statistics.median(theirs),
        }
    return result


def share_of_limit(model: Model, test: Test, speed: float, ceiling: float) -> dict[str, float]:
    """Only the matrices count as work: attention's products and the cache's bytes do not."""
    found = list(matrices(model.plan.graph))
    if test.generated:
        read = speed * sum(count * matrix.size for _, count, matrix in found)
        return {"read_bandwidth_gbs": ceiling / 1e9, "gbs": read / 1e9, "share": read / ceiling}
    done = (
        2
        * speed
        * sum(
            count * matrix.rows * matrix.columns / (test.prompt if op.only_logits_rows else 1)
            for op, count, matrix in found
        )
    )
    peak = "f32_peak_gops" if model.plan.gpu else "int8_peak_gops"
    return {peak: ceiling / 1e9, "gops": done / 1e9, "share": done / ceiling}


def matrices(graph: Graph) -> Iterator[tuple[Op, int, Tensor]]:
    """Each kind of matrix that a row meets, and how many of it."""
    for op in graph.ops:
        if isinstance(op, Linear):
            yield op, 1, op.weight
        elif isinstance(op, HeadLinear):
            yield op, len(op.weights), op.weights[0]
        elif isinstance(op, Experts):
            yield from ((op, op.route.routing.ranks, stack[0]) for stack in op.stacks)


def _llama_bench_fields(model: Model, test: Test, speeds: list[float]) -> dict[str, Any]:
    settings, gpu = model.settings, model.plan.gpu
    times = [round(1e9 * (test.prompt + test.generated) / speed) for speed in speeds]
    return {
        "report_version": REPORT_VERSION,
        "build_commit": f"stretto-{stretto.__version__}",
        "build_number": 0,
        "cpu_info": machine.cpu_name(),
        "cpu_target": model.plan.target.name,
        "gpu_info": gpu.product if gpu else "",
        "backends": f"{gpu.backend.name} ({gpu.api})" if gpu else "CPU",
        "model_filename": str(model.file.path),
        "model_type": describe(model.file),
        "model_size": model.file.size,
        "model_n_params": model.file.parameters,
        "n_batch": settings.scheduler.batch_size,
        "n_ubatch": settings.scheduler.ubatch_size,
        "n_threads": model.plan.threads,
        "type_k": settings.lossy.cache_type_k,
        "type_v": settings.lossy.cache_type_v,
        "n_gpu_layers": model.plan.gpu_layers,
        "flash_attn": True,
        "test": test.name,
        "n_prompt": test.prompt,
        "n_gen": test.generated,
        "n_depth": test.depth,
        "test_time": datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ"),
        "avg_ns": round(statistics.mean(times)),
        "stddev_ns": round(_deviation(times)),
        "avg_ts": statistics.mean(speeds),
        "stddev_ts": _deviation(speeds),
        "samples_ns": times,
        "samples_ts": speeds,
    }


def _deviation(values: list[float] | list[int]) -> float:
    return statistics.stdev(map(float, values)) if len(values) > 1 else 0.0

"""Timing the engine as llama-bench times llama.cpp, with the same fields in each result."""

import random
import statistics
import time
from collections.abc import Iterator, Sequence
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

_WARM_UP_PREFILL_TOKENS = 512
_WARM_UP_DECODE_TOKENS = 8

Roofline = MachineLimits | GpuLimits


@dataclass(frozen=True)
class Test:
    """Prefill `n_prompt` tokens or decode `n_gen`, after `n_depth` that are in the KV cache."""

    n_prompt: int = 0
    n_gen: int = 0
    n_depth: int = 0

    @property
    def name(self) -> str:
        name = f"pp{self.n_prompt}" if self.n_prompt else f"tg{self.n_gen}"
        return f"{name} @ d{self.n_depth}" if self.n_depth else name

    @property
    def context(self) -> int:
        """The context that the test needs. Decode has an untimed prompt token and first sample."""
        return self.n_depth + self.n_prompt + self.n_gen + 2


def tokens_per_second(model: Model, test: Test, rng: random.Random) -> float:
    """Time one run on random tokens, through the scheduler, the sampler and the detokeniser."""
    length = test.n_depth + test.n_prompt + 1
    tokens = [rng.randrange(model.tokenizer.size) for _ in range(length)]
    if test.n_gen:
        return _complete(model, tokens, test.n_gen + 1, cached=False).predicted_per_second
    if test.n_depth:  # The prefix cache then supplies the depth's whole pages, which are not timed.
        _complete(model, tokens[: test.n_depth], 1, cached=True)
    return _complete(model, tokens[:-1], 1, cached=bool(test.n_depth)).prompt_per_second


def roofline_of(model: Model) -> Roofline:
    """Prepare to measure the limits of the device that the model runs on."""
    plan = model.plan
    if plan.gpu:
        return gpu_backend_of(plan.gpu).open_limits(plan.gpu)
    return MachineLimits(plan.target, plan.threads)


def measure_limit(roofline: Roofline, test: Test) -> float:
    """Measure what bounds the test: arithmetic for prefill, and memory bandwidth for decode."""
    return roofline.peak() if test.n_prompt else roofline.read_bandwidth()


def measure(
    model: Model, test: Test, repetitions: int, roofline: Roofline, peer: Peer | None
) -> dict[str, Any]:
    """Time a test in turns with the peer and the limit, so that all meet the same noise."""
    rng = random.Random(time.time_ns())
    warm_up = Test(
        n_prompt=min(test.n_prompt, _WARM_UP_PREFILL_TOKENS),
        n_gen=min(test.n_gen, _WARM_UP_DECODE_TOKENS),
    )
    tokens_per_second(model, warm_up, rng)
    speeds = []
    peer_speeds = []
    limits = []
    for _ in range(repetitions):
        limits.append(measure_limit(roofline, test))
        speeds.append(tokens_per_second(model, test, rng))
        limits.append(measure_limit(roofline, test))
        if peer:
            peer_speeds.append(
                peer.tokens_per_second(model, test.n_prompt, test.n_gen, test.n_depth)
            )
    median = statistics.median(speeds)
    result = _llama_bench_fields(model, test, speeds) | {"median_ts": median}
    result |= share_of_limit(model, test, median, statistics.median(limits))
    if model.plan.slots < model.plan.experts:
        result["expert_hit_rate"] = model.program.traffic.hit_rate
    if peer:
        peer_type_k, peer_type_v = cache_types(model.settings.lossy)
        peer_median = statistics.median(peer_speeds)
        result |= {
            "peer": str(peer.path),
            "peer_samples_ts": peer_speeds,
            "peer_type_k": peer_type_k,
            "peer_type_v": peer_type_v,
            "peer_ts": peer_median,
            "ratio": median / peer_median,
        }
    return result


def share_of_limit(model: Model, test: Test, speed: float, limit: float) -> dict[str, float]:
    """Express a speed as a share of `measure_limit`. Only matmuls with weights count as work."""
    if test.n_gen:
        token_bytes = sum(count * matrix.size for _, count, matrix in matrices(model.plan.graph))
        bandwidth = speed * token_bytes
        return {
            "read_bandwidth_gbs": limit / 1e9,
            "gbs": bandwidth / 1e9,
            "share": bandwidth / limit,
        }
    prompt_operations = 0
    for op, count, matrix in matrices(model.plan.graph):
        rows = 1 if op.only_logits_rows else test.n_prompt
        prompt_operations += 2 * count * matrix.rows * matrix.columns * rows
    rate = speed * prompt_operations / test.n_prompt
    gpu = model.plan.gpu
    peak_type = gpu_backend_of(gpu).matmul_type if gpu else "int8"
    return {f"{peak_type}_peak_gops": limit / 1e9, "gops": rate / 1e9, "share": rate / limit}


def matrices(graph: Graph) -> Iterator[tuple[Op, int, Tensor]]:
    """Yield (op, count, matrix): in `op`, a token meets `count` matrices shaped like `matrix`."""
    for op in graph.ops:
        if isinstance(op, Linear):
            yield op, 1, op.weight
        elif isinstance(op, HeadLinear):
            yield op, len(op.weights), op.weights[0]
        elif isinstance(op, Experts):
            for stack in op.stacks:
                yield op, op.route.routing.ranks, stack[0]


def _complete(model: Model, prompt: list[int], max_tokens: int, *, cached: bool) -> Timings:
    options = Options(max_tokens=max_tokens, ignore_eos=True, cache_prompt=cached, seed=0)
    return model.engine.complete(Request(prompt, options)).timings


def _llama_bench_fields(model: Model, test: Test, speeds: list[float]) -> dict[str, Any]:
    settings = model.settings
    gpu = model.plan.gpu
    nanoseconds = [round(1e9 * (test.n_prompt + test.n_gen) / speed) for speed in speeds]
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
        "n_prompt": test.n_prompt,
        "n_gen": test.n_gen,
        "n_depth": test.n_depth,
        "test_time": datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ"),
        "avg_ns": round(statistics.mean(nanoseconds)),
        "stddev_ns": round(_standard_deviation(nanoseconds)),
        "avg_ts": statistics.mean(speeds),
        "stddev_ts": _standard_deviation(speeds),
        "samples_ns": nanoseconds,
        "samples_ts": speeds,
    }


def _standard_deviation(values: Sequence[float]) -> float:
    return statistics.stdev(map(float, values)) if len(values) > 1 else 0.0

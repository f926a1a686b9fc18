"""What the server is doing, as JSON for the status page and as Prometheus metrics."""

import os
import time
from collections.abc import Iterator
from dataclasses import asdict

import psutil
from fastapi import APIRouter, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from stretto.runtime.encoder import Encoder
from stretto.runtime.model import Model
from stretto.server.models import Models, models_of
from stretto.server.wire import Json, Service, json_response

router = APIRouter()

# Each metric's type, the group and name of its figure in the status, and its help.
_METRICS = (
    (GaugeMetricFamily, "requests", "running", "Requests that take part in steps"),
    (GaugeMetricFamily, "requests", "prefilling", "Running requests that await their first token"),
    (GaugeMetricFamily, "requests", "waiting", "Requests in the queue"),
    (CounterMetricFamily, "requests", "finished", "Requests answered"),
    (CounterMetricFamily, "requests", "preempted", "Times that a request gave up its pages"),
    (CounterMetricFamily, "tokens", "prompt", "Prompt tokens computed"),
    (CounterMetricFamily, "tokens", "prompt_seconds", "Seconds in steps with prefill"),
    (CounterMetricFamily, "tokens", "cached", "Prompt tokens taken from a cache"),
    (CounterMetricFamily, "tokens", "generated", "Tokens generated"),
    (CounterMetricFamily, "tokens", "drafted", "Drafted tokens that the model verified"),
    (CounterMetricFamily, "tokens", "accepted", "Drafted tokens that were accepted"),
    (GaugeMetricFamily, "memory", "resident", "Bytes of the whole process"),
    (GaugeMetricFamily, "memory", "weights", "Bytes of weights"),
    (GaugeMetricFamily, "memory", "cache_held", "Bytes of KV cache pages that requests hold"),
    (GaugeMetricFamily, "memory", "cache_idle", "Bytes of KV cache pages kept for later requests"),
    (GaugeMetricFamily, "memory", "cache_total", "Bytes of all KV cache pages"),
    (GaugeMetricFamily, "experts", "slots", "Experts held in each layer"),
    (CounterMetricFamily, "experts", "hits", "Experts that a step found in their slots"),
    (CounterMetricFamily, "experts", "misses", "Experts that had to be read for a step"),
    (CounterMetricFamily, "experts", "prefetched", "Misses whose read began a layer early"),
    (
        CounterMetricFamily,
        "experts",
        "bytes_read",
        "Bytes of experts read from the file, or sent to the GPU",
    ),
    (GaugeMetricFamily, "experts", "hit_rate", "Share of the experts needed that were hits"),
    (CounterMetricFamily, "gpu", "submissions", "Command buffers given to the GPU"),
    (CounterMetricFamily, "gpu", "dispatches", "Kernels dispatched on the GPU"),
    (CounterMetricFamily, "gpu", "bytes_written", "Bytes sent to the GPU"),
    (CounterMetricFamily, "gpu", "bytes_read", "Bytes read back from the GPU"),
    (CounterMetricFamily, "gpu", "f32_retries", "Steps that overflowed f16 and ran again in f32"),
    (GaugeMetricFamily, "gpu", "bytes_held", "Bytes of GPU memory in use"),
)


def _experts(model: Model) -> Json | None:
    if not model.plan.experts:
        return None
    traffic = model.program.traffic
    sizes = {"count": model.plan.experts, "slots": model.plan.slots}
    return sizes | asdict(traffic) | {"hit_rate": traffic.hit_rate}


def _rates(tokens: Json) -> Json:
    return {
        "draft_acceptance": tokens["accepted"] / max(1, tokens["drafted"]),
        "cache_hit_rate": tokens["cached"] / max(1, tokens["cached"] + tokens["prompt"]),
    }


def summed(snapshots: list[Json]) -> Json:
    """The status of replicas or models as one. A figure that cannot be added is the first one's."""
    groups = {
        group: {name: sum(each[group][name] for each in snapshots) for name in snapshots[0][group]}
        for group in ("requests", "tokens", "memory")
    }
    return snapshots[0] | groups | _rates(groups["tokens"])


def snapshot(service: Service) -> Json:
    """One model's status. The engine goes on meanwhile, so figures may be a step apart."""
    if service.encoder:
        return {"model": service.name, **_encoder_status(service.encoder)}
    engine = service.model.engine
    plan = service.model.plan
    totals = engine.totals
    sizes = plan.footprint.page_bytes
    running = list(engine.scheduler.running)
    gpu_counts = service.model.programs.gpu_counts
    return {
        "model": service.name,
        "requests": {
            "running": len(running),
            "prefilling": sum(not each.has_first_token for each in running),
            "waiting": engine.waiting,
            "finished": totals.finished,
            "preempted": engine.scheduler.preemptions,
        },
        "tokens": {
            "prompt": totals.prompt,
            "prompt_seconds": totals.prompt_seconds,
            "cached": totals.cached,
            "generated": totals.generated,
            "drafted": totals.drafted,
            "accepted": totals.accepted,
        },
        **_rates(vars(totals)),
        "memory": {
            "weights": plan.footprint.weights,
            "cache_held": sum(pool.held * sizes[kind] for kind, pool in engine.pools.items()),
            "cache_idle": sum(pool.idle * sizes[kind] for kind, pool in engine.pools.items()),
            "cache_total": plan.footprint.cache,
        },
        "experts": _experts(service.model),
        "gpu": asdict(gpu_counts) if gpu_counts else None,
        "device": plan.device,
        "context": plan.limits.context,
        "threads": plan.threads,
        "cpu_target": plan.target.name,
    }


def _encoder_status(encoder: Encoder) -> Json:
    runner = encoder.embedder.runner
    totals = runner.totals
    plan = encoder.plan
    now = _nothing_loaded()
    del now["memory"]["resident"]  # It is a figure of the process.
    now["requests"] |= {"running": runner.requests, "finished": totals.finished}
    now["tokens"] |= {"prompt": totals.prompt, "prompt_seconds": totals.prompt_seconds}
    now["memory"]["weights"] = plan.footprint.weights
    return now | {
        "device": "cpu",
        "context": plan.limits.context,
        "threads": plan.threads,
        "cpu_target": plan.target.name,
    }


def _nothing_loaded() -> Json:
    """The status of a server that has no model in memory."""
    groups: Json = {group: {} for group in ("requests", "tokens", "memory")}
    for _, group, name, _ in _METRICS:
        if group in groups:
            groups[group][name] = 0
    others = {"experts": None, "gpu": None, "device": "", "cpu_target": ""}
    return groups | _rates(groups["tokens"]) | others | {"context": 0, "threads": 0}


def server_status(models: Models) -> Json:
    """The sum over the loaded models. A server of several also lists each one under "models"."""
    loaded = {service.name: snapshot(service) for _, service in models.services()}
    now = summed(list(loaded.values())) if loaded else _nothing_loaded()
    now["memory"]["resident"] = psutil.Process().memory_info().rss
    now |= {"uptime_seconds": int(time.time()) - models.started, "pid": os.getpid()}
    names = [offer.name for offer in models.catalog.last_scanned]
    if models.catalog.answers_any_name:
        return now | {"model": names[0]}
    each_model = [
        {"model": name, "state": models.state(name), **loaded.get(name, {})}
        for name in dict.fromkeys([*loaded, *names])
    ]
    return now | {"model": ", ".join(loaded) or "no model is loaded", "models": each_model}


@router.get("/status/json")
async def status(http: Request) -> Response:
    return json_response(server_status(models_of(http)))


@router.get("/metrics")
async def metrics(http: Request) -> Response:
    return as_metrics(server_status(models_of(http)))


class _Figures(Collector):
    """The figures of one status. With several models, each has a label that names its model."""

    def __init__(self, now: Json) -> None:
        self._now = now

    def collect(self) -> Iterator[Metric]:
        each_model = self._now.get("models")
        for family, group, name, meaning in _METRICS:
            unit = "_bytes" if group == "memory" else ""
            is_labelled = each_model is not None and name != "resident"
            metric = family(
                f"stretto_{group}_{name}{unit}", meaning, labels=["model"] if is_labelled else []
            )
            for figures in each_model if each_model is not None and is_labelled else [self._now]:
                if figures.get(group):
                    labels = [figures["model"]] if is_labelled else []
                    metric.add_metric(labels, figures[group][name])
            if metric.samples:
                yield metric
        if each_model is not None:
            meaning = "Whether the model is in memory"
            loaded = GaugeMetricFamily("stretto_model_loaded", meaning, labels=["model"])
            for figures in each_model:
                loaded.add_metric([figures["model"]], int(figures["state"] == "loaded"))
            yield loaded


def as_metrics(now: Json) -> Response:
    """A status in Prometheus's text format."""
    return Response(generate_latest(_Figures(now)), media_type=CONTENT_TYPE_LATEST)

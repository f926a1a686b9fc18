"""What the server is doing, as JSON for the status page and as Prometheus metrics."""

import os
import time
from dataclasses import asdict

import psutil
from starlette.requests import Request
from starlette.responses import Response

from stretto.runtime.encoder import Encoder
from stretto.runtime.model import Model
from stretto.server.figures import FIGURES
from stretto.server.models import Models, models_of
from stretto.server.router import Router
from stretto.server.wire import Json, Service, json_response

router = Router()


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
    for _, group, name, _ in FIGURES:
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
    from stretto.server.metrics import as_metrics

    return as_metrics(server_status(models_of(http)))

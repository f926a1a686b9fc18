"""The memory plan: how large a context fits beside the weights, decided before anything loads."""

import logging
from dataclasses import dataclass, replace

from stretto.backends.cpu.program import Footprint, footprint
from stretto.base import machine
from stretto.base.errors import InputError, ModelError
from stretto.base.files import human_size
from stretto.base.settings import Settings
from stretto.formats.model_file import ModelFile
from stretto.graph.program import Graph
from stretto.graph.step import PAGE, Limits, Window, pages_for
from stretto.jit.targets import Target, choose_target
from stretto.models import build_graph, short_rope_context, trained_context

log = logging.getLogger(__name__)

_LEAST_DEFAULT_CONTEXT = 512
_MOST_DEFAULT_CONTEXT = 1 << 20
_LOGIT_ROWS = 32  # at a time, where a request wants them for a whole prompt


@dataclass(frozen=True)
class Plan:
    graph: Graph
    limits: Limits
    target: Target
    threads: int
    footprint: Footprint
    available: int

    @property
    def fits(self) -> bool:
        return self.footprint.total <= self.available


def make_plan(file: ModelFile, settings: Settings) -> Plan:
    """With no context size given, the model's own is halved until there is room to spare."""
    target, available = choose_target(settings.cpu_target), machine.available_memory()
    context = settings.ctx_size or min(trained_context(file), _MOST_DEFAULT_CONTEXT)
    if original := short_rope_context(file):
        context = settings.ctx_size or original  # so that free memory never picks the factors
    while True:
        graph = build_graph(file, context)
        rows = min(settings.rows_per_step, context)
        windows = {cache.window for cache in graph.caches}
        pages = {
            window: pool_pages(window, context, rows, settings.parallel, settings.ctx_checkpoints)
            for window in windows
        }
        limits = Limits(rows, min(rows, max(settings.parallel, _LOGIT_ROWS)), context, pages)
        size = footprint(graph, limits, target)
        if settings.cache_ram > 0 and None in pages:
            extra = (settings.cache_ram << 20) // size.page_bytes[None]
            limits = replace(limits, pages=pages | {None: pages[None] + extra})
            size = footprint(graph, limits, target)
        roomy = size.total + size.cache <= available
        if settings.ctx_size or roomy or context <= _LEAST_DEFAULT_CONTEXT:
            return Plan(graph, limits, target, settings.workers, size, available)
        context = max(context // 2, _LEAST_DEFAULT_CONTEXT)


def pool_pages(window: Window, context: int, rows: int, parallel: int, checkpoints: int = 0) -> int:
    """Sequences share one context's worth of pages. Of a window, each needs only that much."""
    if window is None:
        return pages_for(context)
    return min(
        pages_for(context), (parallel + checkpoints) * (pages_for(window) + 2) + pages_for(rows)
    )


def approve(plan: Plan, file: ModelFile, settings: Settings) -> None:
    """Refuse a plan that cannot fit, and point out a context that is not the model's own."""
    size, context, trained = plan.footprint, plan.limits.context, trained_context(file)
    room = plan.available - size.weights - size.workspace
    fitting = context * room // size.cache // PAGE * PAGE
    if fitting <= 0 and not plan.fits:
        raise ModelError(
            f"{file.path.name} needs {human_size(size.total)} of memory and "
            f"{human_size(plan.available)} is available; use a smaller model or quantisation"
        )
    if not plan.fits:
        raise InputError(
            f"a context of {context} tokens needs {human_size(size.cache)} of memory and "
            f"{human_size(room)} is left beside the weights; use --ctx-size {fitting} or less",
            "ctx_size",
        )
    if context < trained and not settings.ctx_size:
        log.info(
            "the context is %d of the model's %d tokens; --ctx-size changes it", context, trained
        )
    if context > trained:
        log.warning("the context of %d tokens is longer than the model's own %d", context, trained)

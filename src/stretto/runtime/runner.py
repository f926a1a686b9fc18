"""Assembling what an engine runs on: page pools, a prefix cache and a speculator."""

from stretto.base.settings import PrefixCacheSettings, Settings
from stretto.engine.prefix_cache import PrefixCache
from stretto.engine.runner import ModelRunner
from stretto.formats.model_file import ModelFile
from stretto.graph.cache_kinds import CacheKind
from stretto.graph.program import Program
from stretto.graph.step import Limits
from stretto.memory.pool import PagePool
from stretto.planning.plan import Plan
from stretto.runtime.programs import Programs
from stretto.speculation.networks import DRAFTERS
from stretto.speculation.priming import read_priming
from stretto.speculation.speculator import Speculator, choose_drafters

# Without --cache-ram, cached prefixes may keep so many bytes of the pages that the context spares.
_DEFAULT_PREFIX_CACHE_BYTES = 4 << 30
_PICTURE_CACHE_BYTES = 256 << 20


def _page_pools(
    program: Program, limits: Limits, settings: PrefixCacheSettings
) -> dict[CacheKind, PagePool]:
    budget = _DEFAULT_PREFIX_CACHE_BYTES if settings.cache_ram < 0 else settings.cache_ram << 20
    max_prefixes = None if settings.prefix_cache_slots < 0 else settings.prefix_cache_slots
    pools = {}
    for kind, page_bytes in program.page_bytes.items():
        max_idle = kind.max_cached_pages(budget // page_bytes, settings.ctx_checkpoints)
        pools[kind] = PagePool(limits.pages[kind], max_idle, max_prefixes)
    return pools


def _prompt_slots(plan: Plan, settings: PrefixCacheSettings) -> int:
    """How many whole prompts are cached up to their last token."""
    if not settings.cache_ram or not settings.prefix_cache_slots:
        return 0
    if "features" in plan.graph.outputs:
        return 0  # The drafter needs the features of a prompt's last rows, so those are run again.
    return settings.prefill_cache_slots


def _speculator(
    file: ModelFile, plan: Plan, programs: Programs, settings: Settings
) -> Speculator | None:
    if not plan.limits.tree_rows:
        return None
    draft = plan.draft
    drafter = None
    if draft and programs.drafter:
        drafter = DRAFTERS[draft.network.kind](
            draft.network,
            draft.graph,
            programs.drafter,
            draft.limits,
            _page_pools(programs.drafter, draft.limits, settings.prefix_cache),
            settings.speculation.spec_draft_p_min,
            programs.open_drafter_chains,
        )
    primed = read_priming(file) if settings.speculation.asks_for("ngram") else None
    drafters = choose_drafters(settings.speculation, drafter, primed)
    return Speculator(drafters, plan.limits, plan.stages[0].limits.rows, settings.speculation)


def _drafter_input(plan: Plan) -> str | None:
    """The name of the model's output that its drafter network reads, if it has one."""
    if not plan.draft:
        return None
    return "hidden" if plan.draft.graph.borrowed else "features"


def make_runner(file: ModelFile, plan: Plan, programs: Programs, settings: Settings) -> ModelRunner:
    """The runner takes over the programs. If it cannot be made, they are closed."""
    try:
        pools = _page_pools(programs.model, plan.limits, settings.prefix_cache)
        speculator = _speculator(file, plan, programs, settings)
        disk = PrefixCache.open_disk(file, plan, settings)
    except BaseException:
        programs.close()
        raise
    prompt_slots = _prompt_slots(plan, settings.prefix_cache)
    return ModelRunner(
        program=programs.model,
        limits=plan.limits,
        pools=pools,
        prefix_cache=PrefixCache(programs.model, pools, prompt_slots, disk),
        speculator=speculator,
        features=_drafter_input(plan),
        unload=programs.close,
        bursts=programs.bursts,
        picture_cache_bytes=_PICTURE_CACHE_BYTES if settings.prefix_cache.cache_ram else 0,
    )

"""Planning a model beside others: they make way if it would be much worse off than alone."""

from stretto.base.settings import Settings
from stretto.formats.model_file import ModelFile
from stretto.planning.fitting import make_plan
from stretto.planning.plan import Plan
from stretto.planning.siblings import with_sibling
from stretto.planning.validation import validate_plan
from stretto.runtime.host import Host

# Beside other models, a default context may shrink to this size. Coding agents need no less.
_ENOUGH_CONTEXT = 65_536
# Expert slots fill the free memory, so any neighbour costs some. A model accepts this share of what
# it would get alone, or it and an embedder would unload each other at every request.
_ENOUGH_SLOTS = 0.75


def plan_with_room(file: ModelFile, settings: Settings, host: Host) -> Plan:
    """A plan that fits, after unloading as many of the Host's other models as that takes."""
    plan = make_plan(file, settings, host.ledger)
    if not host.ledger.is_empty:
        whole_ledger = host.ledger.emptied()
        alone = make_plan(file, settings, whole_ledger)
        if not alone.fits:  # Nothing is unloaded for a model that cannot fit anyway.
            validate_plan(alone, file, settings, whole_ledger)
        while _is_squeezed(plan, alone) and host.make_room():
            plan = make_plan(file, settings, host.ledger)
    plan = with_sibling(plan, file, settings)
    validate_plan(plan, file, settings, host.ledger)
    return plan


def _is_squeezed(plan: Plan, alone: Plan) -> bool:
    """Whether the other models cost it context, resident weights, its GPU or its tower."""
    return (
        not plan.fits
        or plan.limits.context < min(alone.limits.context, _ENOUGH_CONTEXT)
        or plan.slots < _ENOUGH_SLOTS * alone.slots
        or len(plan.residency.lazy) > len(alone.residency.lazy)
        or plan.gpu_layers < alone.gpu_layers
        or (alone.tower is not None and plan.tower is None)
    )

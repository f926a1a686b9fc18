"""What the execution rules decide for a model, from the facts about it and its step."""

from dataclasses import dataclass
from typing import Any

from stretto.backends.webgpu.adapters import Adapter
from stretto.base.rules import Decision, Rules
from stretto.base.settings import GpuSettings
from stretto.graph.ops import Embed
from stretto.graph.program import Graph


@dataclass(frozen=True)
class SubmitPolicy:
    rules: Rules
    facts: dict[str, Any]
    records_ahead: bool = False
    frees_workspace: bool = False

    def decide(self, name: str, **now: Any) -> Decision:
        return self.rules.decide(name, self.facts | now)

    def __call__(self, name: str, **now: Any) -> Any:
        return self.decide(name, **now).value


def submit_policy_for(
    settings: GpuSettings,
    graph: Graph,
    name: str,
    layers: int,
    width: int,
    *,
    adapter: Adapter | None,
    has_lazy_tables: bool,
    drafts: bool,
) -> SubmitPolicy:
    halves = adapter is not None and "shader-f16" in adapter.features
    tables = [op for op in graph.ops if isinstance(op, Embed)]
    facts = {
        "hasDevice": adapter is not None,
        "useGPU": adapter is not None,
        "debug": False,
        "disableCommandBatching": settings.command_batching is False,
        "kvLayout": "paged",
        "isBdpaPagedLayout": False,
        "batchSize": settings.decode_burst,
        "gpuSamplingAvailable": settings.backend_sampling is not False,
        "disableMultiTokenDecode": settings.decode_burst == 1,
        "finitenessFallbackWindowOpen": False,
        "hasLinearAttentionLayers": bool(graph.recurrent),
        "hasRangeBackedPerLayerInputs": has_lazy_tables,
        "hasGpuSplitPerLayerInputs": len(tables) > 1 and not has_lazy_tables,
        "hasHotVocabularyBatchDecode": False,
        "selfSpeculationEnabled": drafts,
        "modelId": name,
        # A recurrent state is updated in place, so a step that overflowed could not be run again.
        "activationDtype": "f16" if halves and not graph.recurrent else "f32",
        "numLayers": layers,
        "hiddenSize": width,
        "currentSeqLen": 0,
        "maxDecodeTokens": 2**24,
        "numTokens": 1,
    }
    return SubmitPolicy(
        Rules.load(settings.rules),
        facts,
        settings.decode_boundary_overlap is not False,
        settings.phase_aware_workspace,
    )

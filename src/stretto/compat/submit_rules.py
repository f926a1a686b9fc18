"""A rule file (`--rules`) as a submit policy. Doppler's names for facts and rules end here."""

from dataclasses import dataclass
from typing import Any

from stretto.backends.gpu.submit_policy import ModelFacts, PolicyFile, StepFacts, SubmitPolicy
from stretto.base.settings import GpuSettings
from stretto.compat.rules import Decision, Rules

_FIRST_DECODE_STEP = StepFacts()


@dataclass(frozen=True)
class RuleFile(PolicyFile):
    """The checked tables of a --rules file, which become a policy once the model is known."""

    rules: Rules

    def policy(self, model: ModelFacts, settings: GpuSettings) -> "RulePolicy":
        return RulePolicy(self.rules, model, settings)


class RulePolicy(SubmitPolicy):
    """A policy whose every decision is looked up in a rule's table."""

    def __init__(self, rules: Rules, model: ModelFacts, settings: GpuSettings) -> None:
        super().__init__(model, settings)
        self.rules = rules
        self._model_facts = {
            "modelId": model.name,
            "numLayers": model.layers,
            "hiddenSize": model.hidden_size,
            "hasDevice": model.on_gpu,
            "useGPU": model.on_gpu,
            "activationDtype": "f16" if model.prefills_in_f16 else "f32",
            "hasLinearAttentionLayers": model.is_recurrent,
            "hasRangeBackedPerLayerInputs": model.has_lazy_tables,
            "hasGpuSplitPerLayerInputs": model.embedding_tables > 1 and not model.has_lazy_tables,
            "selfSpeculationEnabled": model.has_drafter,
            "disableCommandBatching": settings.command_batching is False,
            "gpuSamplingAvailable": settings.backend_sampling is not False,
            "batchSize": settings.decode_burst,
            "disableMultiTokenDecode": settings.decode_burst == 1,
            # Doppler's rules may test these too, which never vary here.
            "debug": False,
            "kvLayout": "paged",
            "isBdpaPagedLayout": False,
            "hasHotVocabularyBatchDecode": False,
        }

    def decide(self, rule: str, step: StepFacts = _FIRST_DECODE_STEP) -> Decision:
        """The rule's value for a step, with the entry that matched and the reason."""
        step_facts: dict[str, Any] = {
            "numTokens": step.rows,
            "currentSeqLen": step.position,
            "maxDecodeTokens": step.tokens_left,
            "finitenessFallbackWindowOpen": step.follows_overflow,
        }
        return self.rules.decide(rule, self._model_facts | step_facts)

    def batches_decode(self, step: StepFacts) -> bool:
        return bool(self.decide("decodeRecorderEnabled", step).value)

    def batches_profile(self) -> bool:
        return bool(self.decide("profileDecodeRecorderEnabled").value)

    def allows_burst(self, step: StepFacts) -> bool:
        return bool(self.decide("batchDecodeEnabled", step).value)

    def burst_cap(self, step: StepFacts) -> int | None:
        cap: int | None = self.decide("maxBatchDecodeTokens", step).value
        return cap

    def prefill_chunk_layers(self, step: StepFacts) -> int:
        return int(self.decide("prefillRecorderChunkLayers", step).value)

    def retries_in_f32(self, step: StepFacts) -> bool:
        return bool(self.decide("finitenessFallbackActivationDtype", step).value == "f32")

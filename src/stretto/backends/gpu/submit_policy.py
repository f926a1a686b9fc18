"""The submit policy decides how a step's commands are grouped into submissions to a GPU.

`SubmitPolicy` holds the built-in decisions. A rule file (`--rules`) is read into a subclass of it
before a model is loaded, so that no back end knows that file's format.
"""

from dataclasses import dataclass

from stretto.base.declarations import ForeignFile
from stretto.base.settings import GpuSettings

# A long burst of a large model would hold back its text, and gain little.
LARGE_HIDDEN_SIZE = 5120
LARGE_MODEL_BURST_STEPS = 2

# Some systems reset a GPU whose submission takes two seconds, so prefill is submitted in chunks.
LONG_PREFILL_ROWS = 128
LONG_PREFILL_CHUNK_LAYERS = 4
SHORT_PREFILL_CHUNK_LAYERS = 16


@dataclass(frozen=True, kw_only=True)
class ModelFacts:
    """What a policy may know about the model and its device."""

    name: str = ""
    layers: int = 1
    hidden_size: int = 0
    is_recurrent: bool = False
    embedding_tables: int = 1
    has_lazy_tables: bool = False
    has_drafter: bool = False
    on_gpu: bool = True
    device_has_f16: bool = False

    @property
    def prefills_in_f16(self) -> bool:
        """A recurrent state is updated in place, so a step that overflowed could not be retried."""
        return self.device_has_f16 and not self.is_recurrent


@dataclass(frozen=True)
class StepFacts:
    """What a policy may know about a step. Only for a burst is more than `rows` filled in."""

    rows: int = 1
    position: int = 0  # of the longest sequence
    tokens_left: int = 2**24  # that every sequence may still generate
    follows_overflow: bool = False  # whether the last step overflowed f16


class SubmitPolicy:
    """The decisions for one model on one device."""

    def __init__(self, model: ModelFacts, settings: GpuSettings) -> None:
        self.model = model
        self.settings = settings

    @property
    def records_ahead(self) -> bool:
        """Whether the next decode step's commands are recorded while the GPU works."""
        return self.settings.decode_boundary_overlap is not False

    @property
    def frees_prefill_workspace(self) -> bool:
        return self.settings.phase_aware_workspace

    def batches_decode(self, step: StepFacts) -> bool:
        """Whether a decode step is one submission, rather than one for each dispatch."""
        return self.model.on_gpu and self.settings.command_batching is not False

    def batches_profile(self) -> bool:
        """Whether a profiled step is one submission, which the GPU's own clock times."""
        return True

    def allows_burst(self, step: StepFacts) -> bool:
        """Whether one submission may hold several decode steps."""
        return (
            self.model.on_gpu
            and self.settings.command_batching is not False
            and self.settings.backend_sampling is not False
            and self.settings.decode_burst > 1
            and not step.follows_overflow
        )

    def burst_cap(self, step: StepFacts) -> int | None:
        """A limit on a burst's steps beside `--decode-burst`, if there is one."""
        return LARGE_MODEL_BURST_STEPS if self.model.hidden_size >= LARGE_HIDDEN_SIZE else None

    def prefill_chunk_layers(self, step: StepFacts) -> int:
        """How many layers of a prefill step go into one submission."""
        if step.rows > LONG_PREFILL_ROWS:
            return LONG_PREFILL_CHUNK_LAYERS
        return SHORT_PREFILL_CHUNK_LAYERS

    def retries_in_f32(self, step: StepFacts) -> bool:
        """Whether a step that overflowed f16 is run again in f32, rather than failing."""
        return True

    def burst_steps(self, step: StepFacts) -> int:
        """The steps of the next burst.

        A burst of one step can still be queued behind another. With 0, the step is run plainly.
        """
        if not self.batches_decode(step):
            return 0
        if not self.allows_burst(step):
            return 0 if step.follows_overflow else 1
        return min(self.settings.decode_burst, self.burst_cap(step) or step.tokens_left)


class PolicyFile(ForeignFile):
    """A rule file that has been read and checked."""

    def policy(self, model: ModelFacts, settings: GpuSettings) -> SubmitPolicy:
        raise NotImplementedError


def choose_policy(model: ModelFacts, settings: GpuSettings) -> SubmitPolicy:
    """The policy of the settings' rule file, or else the built-in one."""
    if settings.rules is None:
        return SubmitPolicy(model, settings)
    assert isinstance(settings.rules, PolicyFile), "the rule file has not been read"
    return settings.rules.policy(model, settings)

"""The one request type, and the events that answer it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from stretto.base.errors import StrettoError
from stretto.base.options import Options
from stretto.engine.constraints import Constraints
from stretto.engine.pictures import PromptPicture
from stretto.graph.ops import Rows


@dataclass(frozen=True)
class Request:
    """A prompt of token ids, and how its answer is generated."""

    prompt: Sequence[int]
    options: Options
    constraints: Constraints = field(default_factory=Constraints)
    # Is given each prompt position with its row of each output, and again after a preemption.
    on_row: Callable[[int, Mapping[str, Rows]], None] | None = None
    needs_only_hidden: bool = False  # whether `on_row` reads no logits, and nothing is generated
    scores_prompt: bool = False  # whether the prompt's own tokens get log-probabilities
    # For code completion: stop at a line indented less, or at a line's end after these seconds.
    least_indent: int = 0
    line_deadline: float = 0
    pinned: int = 0  # leading tokens that attention still sees under `--fa-window`
    # Requests reuse each other's KV cache and drafting history only if their salts are equal.
    cache_salt: bytes = field(default=b"", repr=False)
    pictures: Sequence[PromptPicture] = ()  # that take the place of some of the prompt's tokens
    adapter_scales: tuple[float, ...] = ()  # of all of the model's adapters; none for the defaults

    @property
    def wants_all_rows(self) -> bool:
        return self.scores_prompt or self.on_row is not None


class _Figures(Mapping[str, Any]):
    """A dataclass that also reads as a mapping, so `dict(...)` makes it JSON."""

    def __getitem__(self, name: str) -> Any:
        return vars(self)[name]

    def __iter__(self) -> Iterator[str]:
        return iter(vars(self))

    def __len__(self) -> int:
        return len(vars(self))


@dataclass(frozen=True, eq=False)
class Usage(_Figures):
    """The tokens of a prompt and its answer, as OpenAI counts them."""

    prompt_tokens: int
    completion_tokens: int
    total_tokens: int


@dataclass(frozen=True, eq=False)
class Timings(_Figures):
    """Counts and times under llama-server's names. The first token is part of the prefill."""

    cache_n: int
    prompt_n: int
    prompt_ms: float
    prompt_per_second: float
    predicted_n: int
    predicted_ms: float
    predicted_per_second: float
    draft_n: int = 0
    draft_n_accepted: int = 0


@dataclass(frozen=True)
class Logprob:
    """A token's log-probability under the model's own distribution, before any sampler."""

    token: int
    logprob: float
    top: list[tuple[int, float]]  # the likeliest tokens at this position, best first


@dataclass(frozen=True)
class Completion:
    """A whole answer, as the engine generated it."""

    text: str
    tokens: list[int]  # without the token that ended the turn
    finish_reason: str  # "stop" or "length"
    usage: Usage
    timings: Timings
    logprobs: list[Logprob] = field(default_factory=list)
    stop: str | None = None  # the stop string that ended it
    reasoning_tokens: int = 0
    reasoning_was_cut: bool = False  # by the thinking budget


@dataclass(frozen=True)
class Piece:
    """The next part of an answer. The last one carries the whole."""

    text: str
    tokens: list[int]
    logprobs: list[Logprob] = field(default_factory=list)
    completion: Completion | None = None
    prompt_logprobs: Sequence[Logprob] = ()  # in the first piece; from the second token on

    @staticmethod
    def joined(pieces: Sequence["Piece"]) -> "Piece":
        """Consecutive pieces of one answer, as one."""
        return Piece(
            "".join(piece.text for piece in pieces),
            [token for piece in pieces for token in piece.tokens],
            [logprob for piece in pieces for logprob in piece.logprobs],
            pieces[-1].completion,
            pieces[0].prompt_logprobs,
        )


Event: TypeAlias = Piece | StrettoError
# Called on the engine's thread, so it must be quick.
Sink: TypeAlias = Callable[[Event], None]

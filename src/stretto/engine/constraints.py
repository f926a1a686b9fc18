"""Which tokens an answer may take next: its grammar, and the end of its thinking budget."""

from collections import deque
from copy import copy
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property

from stretto.base.errors import InputError
from stretto.text.grammar import Matcher
from stretto.text.reply import Markers
from stretto.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class Constraints:
    shown: frozenset[int] = frozenset()  # control tokens that a parser needs to see spelled
    matcher: Matcher | None = None  # for the answer after any reasoning
    trigger: str = ""  # if set, the grammar starts with it and applies once it has been written
    is_call: bool = False  # whether the grammar is that of tool calls
    markers: Markers | None = None
    is_reasoning: bool = False  # at the end of the prompt
    is_answering: bool = False  # whether the prompt has the header of an answer in channels
    budget: int | None = None  # tokens of reasoning before it is closed by force
    terminator: str = ""  # what closes it then


class Phase(Enum):
    UNDECIDED = auto()
    REASONING = auto()
    ANSWER = auto()


class ConstraintState:
    def __init__(self, constraints: Constraints, tokenizer: Tokenizer) -> None:
        self._constraints, self._tokenizer = constraints, tokenizer
        self._matcher: Matcher | None = None
        self._forced: deque[int] = deque()
        self._recent = b""  # enough of this phase's text to find a marker in
        self.reasoning_tokens, self.was_forced = 0, False
        self._header = (constraints.markers.answer if constraints.markers else "").encode()
        self._awaits_header, self._written = (
            bool(self._header) and not constraints.is_answering,
            b"",
        )
        may_reason = constraints.markers and (constraints.trigger or not constraints.matcher)
        self._enter(
            Phase.REASONING
            if constraints.is_reasoning
            else Phase.UNDECIDED
            if may_reason
            else Phase.ANSWER
        )

    def _enter(self, phase: Phase) -> None:
        self._phase, self._recent, constraints = phase, b"", self._constraints
        if phase is Phase.ANSWER and constraints.matcher and not constraints.trigger:
            self._matcher = constraints.matcher.copy()
        self._check_budget()

    def _check_budget(self) -> None:
        budget = self._constraints.budget
        is_spent = budget is not None and self.reasoning_tokens >= budget
        if self._phase is Phase.REASONING and is_spent and not self.was_forced:
            self._forced.extend(self._tokenizer.encode_continuation(self._constraints.terminator))
            self.was_forced = True

    @cached_property
    def _all_but_stops(self) -> bytes:
        size, stops = self._tokenizer.size, self._tokenizer.vocabulary.stops
        return ((1 << size) - 1 - sum(1 << token for token in stops)).to_bytes(
            -(-size // 8), "little"
        )

    @property
    def may_stop(self) -> bool:
        """Stop strings apply to text: not to reasoning, the gap after it, headers or calls."""
        if self._awaits_header:
            return False
        if self._matcher:
            return not self._constraints.is_call and bool(self._recent or not self.reasoning_tokens)
        return self._phase is not Phase.REASONING and bool(
            self._recent.strip() or not self.reasoning_tokens
        )

    @property
    def free_tokens(self) -> int:
        """How many of the next tokens are sure to be free."""
        budget = self._constraints.budget
        if self._constraints.matcher or self._forced:
            return 0
        if budget is None or self._phase is Phase.ANSWER:
            return 2**31
        return max(budget - self.reasoning_tokens, 0)

    def allowed(self) -> bytes | None:
        """One bit for each token; None allows all."""
        if self._forced:
            return (1 << self._forced[0]).to_bytes(-(-self._tokenizer.size // 8), "little")
        if self._matcher is None:
            is_owed = self._constraints.matcher and not self._constraints.trigger
            return self._all_but_stops if is_owed else None
        mask = self._matcher.allowed()
        if self._matcher.error:
            raise InputError(f"the grammar cannot be enforced: {self._matcher.error}", "grammar")
        return mask

    def after(self, token: int) -> "ConstraintState":
        """A copy that has taken this token, good for `allowed` and `after` alone."""
        if self._constraints.matcher is None and self._constraints.budget is None:
            return self
        other = copy(self)
        other._forced, other._matcher = self._forced.copy(), self._matcher and self._matcher.copy()
        other.accept(token)
        return other

    def accept(self, token: int) -> None:
        constraints = self._constraints
        if self._forced:
            self._forced.popleft()
        self._recent = self._recent[-256:] + self._tokenizer.bytes_of(token)
        if self._awaits_header:
            self._awaits_header = not self._written.endswith(self._header)
            self._written = self._written[-256:] + self._tokenizer.bytes_of(token)
        if self._matcher:
            self._matcher.consume([token])
            return
        if constraints.markers and self._phase is Phase.UNDECIDED:
            opening, text = constraints.markers.opening.encode(), self._recent.lstrip()
            if text.startswith(opening):
                self._enter(Phase.REASONING)
            elif not opening.startswith(text):
                self._phase = Phase.ANSWER
        elif constraints.markers and self._phase is Phase.REASONING:
            self.reasoning_tokens += 1
            if constraints.markers.closing.encode() in self._recent and not self._forced:
                self._enter(Phase.ANSWER)
            elif (call := constraints.markers.interruption.encode()) and call in self._recent:
                self._phase, self._recent = Phase.ANSWER, self._recent[self._recent.index(call) :]
            self._check_budget()
        if self._phase is Phase.ANSWER and constraints.matcher and constraints.trigger:
            _, found, rest = self._recent.partition(constraints.trigger.encode())
            if found:
                matcher, self._recent = constraints.matcher.copy(), b""
                matcher.consume(
                    self._tokenizer.encode_continuation((found + rest).decode(errors="ignore"))
                )
                self._matcher = (
                    None if matcher.error else matcher
                )  # The parser copes with the rest.

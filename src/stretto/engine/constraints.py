"""Which tokens an answer may take next, given its grammar and its thinking budget."""

import re
import time
from collections import deque
from copy import copy
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property

from stretto.base.errors import InputError
from stretto.text.grammar import Matcher
from stretto.text.reply import Markers
from stretto.text.tokenizer import Tokenizer
from stretto.text.tools.form import Trigger

# Masks are computed in the engine's thread, so every request waits for them. llguidance's own
# limits count Earley items, which misses the cost of an ambiguous grammar: that grows with the
# cube of the text. So an answer also has a budget of processor time, which other programs on the
# machine do not use up. It starts with the reserve, and each token earns some of that back.
MASK_RESERVE_SECONDS = 0.5
MASK_SECONDS_PER_TOKEN = 0.02
_USUAL_VOCABULARY_SIZE = 100_000  # A mask walks the vocabulary, so a larger one earns more.
# Each node of a draft needs a mask too. A draft stops growing when it has taken this long, and
# its time is kept apart, so that drafting can never make an answer fail.
DRAFT_MASK_SECONDS = 0.01

_RECENT_BYTES = 2048  # enough for a marker, or for a trigger with a tool's name in it
_UNLIMITED = 2**31


@dataclass(frozen=True)
class Constraints:
    """What a request demands of its answer's tokens, apart from sampling."""

    shown: frozenset[int] = frozenset()  # control tokens that the reply parser needs to see spelled
    matcher: Matcher | None = None  # at the start of the grammar of what follows any reasoning
    triggers: tuple[Trigger, ...] = ()  # If there are any, the grammar waits for one of them.
    is_call: bool = False  # whether the grammar is that of tool calls
    markers: Markers | None = None
    is_reasoning: bool = False  # whether the prompt ends inside the model's reasoning
    is_answering: bool = False  # whether the prompt has the header of an answer in channels
    budget: int | None = None  # tokens of reasoning, after which it is closed by force
    terminator: str = ""  # the text that closes it then


class Phase(Enum):
    """The part of its turn that the model is writing."""

    UNDECIDED = auto()  # It may still open its reasoning.
    REASONING = auto()
    ANSWER = auto()


@dataclass
class _Allowance:
    """Processor time that is left for a grammar's work."""

    seconds: float


class ConstraintState:
    """Follows one answer token by token, and gives the mask for the next."""

    def __init__(self, constraints: Constraints, tokenizer: Tokenizer) -> None:
        self.reasoning_tokens = 0
        self.was_forced = False  # whether the thinking budget ended the reasoning
        self._constraints = constraints
        self._tokenizer = tokenizer
        self._matcher: Matcher | None = None  # once the grammar applies
        self._forced: deque[int] = deque()  # the terminator's tokens that are still to come
        self._recent = b""  # the end of this phase's text
        self._gaps: frozenset[int] = frozenset()  # tokens that may come once before the grammar

        self._seconds_per_token = MASK_SECONDS_PER_TOKEN * max(
            tokenizer.size / _USUAL_VOCABULARY_SIZE, 1
        )
        self._allowance = _Allowance(MASK_RESERVE_SECONDS)
        self._draft_allowance = _Allowance(DRAFT_MASK_SECONDS)  # shared by the nodes of one draft

        self._header = constraints.markers.answer.encode() if constraints.markers else b""
        self._awaits_header = bool(self._header) and not constraints.is_answering
        self._before_header = b""  # the end of all the text, while the header is awaited

        # A grammar that applies at once leaves no room for the marker that opens reasoning.
        self._grammar_is_required = bool(constraints.matcher and not constraints.triggers)
        if constraints.is_reasoning:
            self._enter(Phase.REASONING)
        elif constraints.markers and not self._grammar_is_required:
            self._enter(Phase.UNDECIDED)
        else:
            self._enter(Phase.ANSWER)

    @property
    def may_stop(self) -> bool:
        """Whether stop strings apply here.

        They apply to the answer's text, but not to reasoning, the gap after it, headers or calls.
        """
        if self._awaits_header or self._phase is Phase.REASONING:
            return False
        if self._matcher and self._constraints.is_call:
            return False
        has_text = bool(self._recent if self._matcher else self._recent.strip())
        return has_text or not self.reasoning_tokens

    @property
    def free_tokens(self) -> int:
        """How many of the next tokens are sure to need no mask."""
        budget = self._constraints.budget
        if self._constraints.matcher or self._forced:
            return 0
        if budget is None or self._phase is Phase.ANSWER:
            return _UNLIMITED
        return max(budget - self.reasoning_tokens, 0)

    def allowed(self) -> bytes | None:
        """Compute the next token's mask, with one bit for each token. None allows every token."""
        if self._forced:
            return self._as_mask(1 << self._forced[0])
        if self._matcher is None:
            # The turn may not end in the reasoning while an answer in the grammar is still owed.
            return self._all_but_stops if self._grammar_is_required else None
        field = self._matcher.field
        if self._allowance.seconds < 0:
            raise InputError(
                f"{field} is too slow to enforce: its token masks take over "
                f"{self._seconds_per_token * 1000:.0f} ms each; make it smaller or less ambiguous",
                field,
            )
        started = time.thread_time()
        mask = self._matcher.allowed()
        self._allowance.seconds -= time.thread_time() - started
        if self._matcher.error:
            raise InputError(f"{field} cannot be enforced: {self._matcher.error}", field)
        if self._gaps:
            bits = int.from_bytes(mask, "little") | sum(1 << token for token in self._gaps)
            return bits.to_bytes(len(mask), "little")
        return mask

    def after(self, token: int) -> "ConstraintState":
        """Make the state after a drafted token, which is good only for `allowed` and `after`.

        Raise InputError if the draft has used up its time.
        """
        if self._constraints.matcher is None and self._constraints.budget is None:
            return self
        if self._draft_allowance.seconds < 0:
            raise InputError("the draft has no time left for its token masks")
        started = time.thread_time()
        drafted = copy(self)
        drafted._allowance = self._draft_allowance
        drafted._forced = self._forced.copy()
        drafted._matcher = self._matcher.copy() if self._matcher else None
        drafted._advance(token)
        if drafted._matcher:
            self._draft_allowance.seconds -= time.thread_time() - started
        return drafted

    def accept(self, token: int) -> None:
        """Move past the answer's next token."""
        earned = self._allowance.seconds + self._seconds_per_token
        self._allowance.seconds = min(earned, MASK_RESERVE_SECONDS)
        self._draft_allowance.seconds = DRAFT_MASK_SECONDS
        if self._matcher is None:
            self._advance(token)
            return
        started = time.thread_time()
        self._advance(token)
        self._allowance.seconds -= time.thread_time() - started

    def _advance(self, token: int) -> None:
        is_gap = token in self._gaps
        self._gaps = frozenset()
        if is_gap:
            return
        spelling = self._tokenizer.bytes_of(token)
        if self._forced:
            self._forced.popleft()
        self._recent = _end_of(self._recent) + spelling
        if self._awaits_header:
            self._awaits_header = not self._before_header.endswith(self._header)
            self._before_header = _end_of(self._before_header) + spelling
        if self._matcher:
            self._matcher.consume([token])
            return
        markers = self._constraints.markers
        if markers and self._phase is Phase.UNDECIDED:
            self._look_for_opening(markers)
        elif markers and self._phase is Phase.REASONING:
            self.reasoning_tokens += 1
            self._look_for_closing(markers)
            self._check_budget()
        if self._phase is Phase.ANSWER:
            self._look_for_trigger()

    def _enter(self, phase: Phase) -> None:
        self._phase = phase
        self._recent = b""
        if phase is Phase.ANSWER and self._constraints.matcher and self._grammar_is_required:
            self._matcher = self._constraints.matcher.copy()
        self._check_budget()

    def _look_for_opening(self, markers: Markers) -> None:
        opening = markers.opening.encode()
        text = self._recent.lstrip()
        if text.startswith(opening):
            self._enter(Phase.REASONING)
        elif not opening.startswith(text):
            self._phase = Phase.ANSWER

    def _look_for_closing(self, markers: Markers) -> None:
        call = markers.interruption.encode()
        if markers.closing.encode() in self._recent and not self._forced:
            lacks_space = markers.space_after_closing and not self._recent[-1:].isspace()
            self._enter(Phase.ANSWER)
            if self._matcher and lacks_space:
                self._gaps = self._line_breaks()
        elif call and call in self._recent:
            self._phase = Phase.ANSWER
            self._recent = self._recent[self._recent.index(call) :]

    def _line_breaks(self) -> frozenset[int]:
        """Find the tokens with which a model parts its reasoning from its answer."""
        encoded = map(self._tokenizer.encode_continuation, ("\n", "\n\n"))
        return frozenset(tokens[0] for tokens in encoded if len(tokens) == 1)

    def _look_for_trigger(self) -> None:
        """Start the grammar if the model has begun a call."""
        if not (self._constraints.matcher and self._constraints.triggers):
            return
        text = self._recent.decode(errors="ignore")
        for trigger in self._constraints.triggers:
            found = re.search(trigger.pattern, text)
            if not found:
                continue
            written = found.expand(trigger.proper_spelling) + text[found.end() :]
            matcher = self._constraints.matcher.copy()
            matcher.consume(self._tokenizer.encode_continuation(written))
            self._recent = b""
            # If the token went past the trigger and left the grammar, the call goes on without it.
            self._matcher = None if matcher.error else matcher
            return

    def _check_budget(self) -> None:
        """Queue the terminator's tokens if the reasoning has used up its budget."""
        budget = self._constraints.budget
        is_spent = budget is not None and self.reasoning_tokens >= budget
        if self._phase is Phase.REASONING and is_spent and not self.was_forced:
            self._forced.extend(self._tokenizer.encode_continuation(self._constraints.terminator))
            self.was_forced = True

    @cached_property
    def _all_but_stops(self) -> bytes:
        every_token = (1 << self._tokenizer.size) - 1
        stops = sum(1 << token for token in self._tokenizer.vocabulary.stops)
        return self._as_mask(every_token - stops)

    def _as_mask(self, bits: int) -> bytes:
        return bits.to_bytes((self._tokenizer.size + 7) // 8, "little")


def _end_of(text: bytes) -> bytes:
    """Keep the end of a growing text. An ellipsis keeps the cut from looking like its start."""
    return text if len(text) <= _RECENT_BYTES else b"..." + text[-_RECENT_BYTES // 2 :]

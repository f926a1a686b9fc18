"""Compiling grammars with llguidance, and computing the mask of tokens that one allows next."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import Any

from stretto.base.errors import InputError
from stretto.text.tokenizer import Tokenizer

MAX_GRAMMAR_CHARACTERS = 1 << 20

# llguidance limits the Earley items in one row of its chart and in one mask. An object has several
# items in a row for each optional property, so grammars made from schemas get ten times its
# default limits. A grammar that a user wrote keeps the defaults, since it may be ambiguous, and
# then a row costs the cube of its items.
_SCHEMA_LIMITS = {"max_items_in_row": 20_000, "step_max_items": 500_000}

# llguidance compiles by recursion, one level for each rule or bracket that leads to another. A
# chain of 4,000 rules overflows a stack of 8 MiB, which ends the process. So it compiles on a stack
# that is sized for the grammar, of which only the pages that it reaches take memory.
MAX_LEVELS = 100_000
_BASE_STACK_BYTES = 8 << 20
_STACK_BYTES_PER_LEVEL = 16 << 10
_stack_size_lock = threading.Lock()


def check_length(grammar: str, field: str) -> None:
    """Refuse a grammar that is too long to compile."""
    if len(grammar) > MAX_GRAMMAR_CHARACTERS:
        raise InputError(f"{field} is longer than {MAX_GRAMMAR_CHARACTERS} characters", field)


class Matcher:
    """The position of one answer in its grammar."""

    def __init__(self, state: Any, field: str) -> None:
        self._state = state
        self.field = field  # of the request, which an error names

    def copy(self) -> "Matcher":
        return Matcher(self._state.deep_copy(), self.field)

    def allowed(self) -> bytes:
        """Compute the mask of the next token: one bit for each token id, lowest first."""
        return bytes(self._state.compute_bitmask())

    def consume(self, tokens: list[int]) -> None:
        """Advance past these tokens. One that the grammar forbids sets `error`."""
        self._state.consume_tokens(tokens)

    @property
    def error(self) -> str:
        """Why the matcher has failed, or an empty string. A matcher never recovers."""
        return str(self._state.get_error()).partition("\n")[0][:300]


class Grammars:
    """Compiles grammars for one vocabulary, whose token trie is built on first use."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._lock = threading.Lock()

    @cached_property
    def _trie(self) -> Any:
        import llguidance

        tokenizer = self._tokenizer
        vocabulary = tokenizer.vocabulary
        if not vocabulary.stops:
            raise InputError("this model has no token that ends a turn, which a grammar needs")

        class Adapter:
            """The tokenizer as llguidance expects one."""

            eos_token_id = min(vocabulary.stops)
            bos_token_id = vocabulary.bos
            tokens = tuple(map(vocabulary.bytes_of, range(tokenizer.size)))
            special_token_ids = tuple(filter(vocabulary.is_control, range(tokenizer.size)))

            def __call__(self, text: bytes) -> list[int]:
                return tokenizer.encode_continuation(text.decode(), controls=False)

        wrapper = llguidance.TokenizerWrapper(Adapter())
        return llguidance.LLTokenizer(wrapper, tokenizer.size, sorted(vocabulary.stops))

    def compile(self, grammar: str, field: str, *, from_schemas: bool = False) -> Matcher:
        """Compile a grammar in Lark's syntax. llguidance releases the GIL while it works."""
        import llguidance

        check_length(grammar, field)
        levels = sum(map(grammar.count, ":([{"))  # An upper bound, since each level has one.
        if levels > MAX_LEVELS and not from_schemas:
            raise InputError(f"{field} has more than {MAX_LEVELS} rules and brackets", field)
        with self._lock:
            trie = self._trie
        raised_limits: dict[str, Any] = _SCHEMA_LIMITS if from_schemas else {}
        limits = llguidance.LLParserLimits(**raised_limits)

        def start() -> Matcher:
            matcher = Matcher(
                llguidance.LLMatcher(trie, grammar, log_level=0, limits=limits), field
            )
            matcher.allowed()  # Some faults show only in the first mask.
            return matcher

        try:
            matcher = _run_with_stack(
                start, _BASE_STACK_BYTES + min(levels, MAX_LEVELS) * _STACK_BYTES_PER_LEVEL
            )
            problem = matcher.error
        except ValueError as error:
            problem = str(error)[:300]
        if "u16::MAX" in problem:  # llguidance asserts that its symbols fit in 16 bits.
            problem = "it has too many rules"
        if problem:
            raise InputError(f"{field} cannot be enforced: {problem}", field)
        return matcher


def _run_with_stack(work: Callable[[], Matcher], stack_bytes: int) -> Matcher:
    """Do some work in a new thread whose stack has this size, and wait for it."""
    with ThreadPoolExecutor(1, "stretto-grammar") as pool:
        with _stack_size_lock:  # The size is a setting of the whole process.
            usual_size = threading.stack_size(stack_bytes)
            try:
                result = pool.submit(work)
            finally:
                threading.stack_size(usual_size)
        return result.result()

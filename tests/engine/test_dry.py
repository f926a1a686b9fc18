"""DRY's incremental state against a direct reading of its definition."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stretto.base.options import Options
from stretto.engine.dry import DryPenalty

PIECES = [b"a", b"b", b"c", b":", b"x<", b">y"]


def penalties(prompt, generated=(), **options):
    dry = DryPenalty(Options(dry_multiplier=0.5, **options), PIECES.__getitem__)
    repeats = dry.start(prompt)
    for token in generated:
        repeats = dry.after(repeats, token)
    return dry.penalties(repeats)


def by_definition(window, allowed):
    """For breakers of one token, with a base of 2."""
    found = {}
    for end in range(1, len(window)):
        for length in range(allowed, end + 1):
            suffix = window[len(window) - length :]
            if window[end - length : end] == suffix and 3 not in [*suffix, window[end]]:
                found[window[end]] = max(found.get(window[end], 0), 0.5 * 2 ** (length - allowed))
    return found


@settings(max_examples=300, derandomize=True, deadline=None)
@given(
    tokens=st.lists(st.sampled_from([0, 0, 0, 1, 1, 2, 3]), max_size=40),
    prompt_length=st.integers(0, 40),
    allowed=st.integers(0, 3),
    last_n=st.sampled_from([-1, 1, 6, 64]),
)
def test_wherever_the_prompt_ends(tokens, prompt_length, allowed, last_n):
    options = {"dry_base": 2, "dry_allowed_length": allowed, "dry_penalty_last_n": last_n}
    ours = penalties(tokens[:prompt_length], tokens[prompt_length:], **options)
    assert ours == pytest.approx(by_definition(tokens[-last_n:] if last_n > 0 else tokens, allowed))


@pytest.mark.parametrize("prompt_length", range(10))
def test_a_breaker_may_span_tokens(prompt_length):
    tokens = [4, 5, 0, 1, 2, 4, 5, 0, 1]
    parts = tokens[:prompt_length], tokens[prompt_length:]
    assert penalties(*parts, dry_base=2) == pytest.approx({2: 2.0})
    assert penalties(*parts, dry_base=2, dry_sequence_breakers=["<>"]) == pytest.approx({2: 0.5})


def test_a_very_long_repetition_has_a_finite_penalty():
    assert penalties([0] * 50_000, [0], dry_penalty_last_n=-1) == pytest.approx({0: 5e29})

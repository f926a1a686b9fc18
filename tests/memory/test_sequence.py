from stretto.graph.step import PAGE
from stretto.memory.sequence import Sequence


def test_no_salt_makes_a_page_pass_for_a_later_one():
    tokens = list(range(2 * PAGE))
    whole = Sequence(tokens, {}, shares=True)
    second_half = Sequence(tokens[PAGE:], {}, shares=True, cache_salt=whole.page_key(0))
    assert second_half.page_key(0) != whole.page_key(1)


def test_sequences_with_different_salts_have_nothing_in_common():
    first, same, other = (
        Sequence(list(range(100)), {}, shares=True, cache_salt=salt) for salt in (b"a", b"a", b"b")
    )
    assert (first.common_length(same), first.common_length(other)) == (96, 0)
    assert not set(first.keys_within(100)) & set(other.keys_within(100))

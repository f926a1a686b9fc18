"""Shared by the property-based tests. STRETTO_FUZZ=50 tries 50 times as many examples."""

import os

from hypothesis import settings
from hypothesis import strategies as st


def tries(count):
    return settings(max_examples=count * int(os.environ.get("STRETTO_FUZZ", "1")))


def documents(words):
    return st.recursive(
        st.sampled_from([None, True, 0, 1, -1, 2.5, 10**30, 1e999, "", "\ud800", *words]),
        lambda inner: (
            st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(words), inner, max_size=3)
        ),
        max_leaves=8,
    )

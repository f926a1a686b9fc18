import copy
import pickle

import pytest

from stretto.graph.cache_kinds import FULL, STATE, TAIL, PoolDemand, WindowedCache, attention_kind

KINDS = [FULL, STATE, TAIL, WindowedCache(40), WindowedCache(41)]


def test_equal_kinds_are_one_object_even_after_pickling():
    assert len(set(KINDS)) == len({kind.file_tag for kind in KINDS}) == len(KINDS)
    assert pickle.loads(pickle.dumps(KINDS)) == copy.deepcopy(KINDS) == KINDS
    assert attention_kind(40) is KINDS[3]
    assert attention_kind(None) is FULL


@pytest.mark.parametrize(
    ("kind", "entries"),
    [
        (FULL, [0, 1, 2, 3, 4, 5]),
        (WindowedCache(33), [4, 5]),
        (WindowedCache(34), [3, 4, 5]),
        (STATE, [4, 5]),
        (TAIL, [0, 3, 4, 5]),
    ],
)
def test_every_entry_is_either_visible_or_expired(kind, entries):
    assert list(kind.visible_entries(160, 6)) == entries
    assert sorted([*entries, *kind.expired_entries(0, 160)]) == list(range(6))


def test_admission_leaves_room_to_grow():
    def admits(kind, pages):
        return kind.admits(PoolDemand(pages, pages, sequences=2, missing_entries=10))

    assert (admits(FULL, 11), admits(FULL, 12)) == (False, True)
    assert (admits(STATE, 5), admits(STATE, 6)) == (False, True)

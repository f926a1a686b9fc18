"""What follows from the declaration of a setting: its check, its flag and its keywords."""

import pickle

import click
import pytest

from stretto import StrettoError
from stretto.base.settings import SETTINGS, Settings
from stretto.cli.serve import serve
from stretto.config import Config

FLAGS = {each.name: each for each in serve.params if isinstance(each, click.Option)}


def test_each_setting_has_its_flags_and_a_sentence_of_help():
    for name, declared in SETTINGS.items():
        spelled = {spelling for flag in declared.flags for spelling in flag.split("/")}
        assert {*FLAGS[name].opts, *FLAGS[name].secondary_opts} == spelled
        assert declared.help.endswith(".") and not declared.help[0].islower()


@pytest.mark.parametrize(
    ("keywords", "expected"),
    [
        ({"draft_max": 3}, {"spec_draft_n_max": 3}),
        ({"swa_checkpoints": 2, "ctx_checkpoints": 2}, {"ctx_checkpoints": 2}),
        ({"gpu_layers_draft": "ALL"}, {"spec_draft_ngl": "all"}),
        ({"no_ddtree": True}, {"ddtree": False}),
        ({"fit": False, "threads": None}, {"fit": "off"}),
        ({"adaptive_experts": True}, {"adaptive_experts": 0.8}),
        ({"spec_type": ["lookup", "Draft-MTP"]}, {"spec_type": "draft-mtp,lookup"}),
    ],
)
def test_a_keyword_is_any_long_flag(keywords, expected):
    assert Config.from_keywords(keywords).settings.non_default() == expected


@pytest.mark.parametrize(
    ("keywords", "said"),
    [
        ({"draft_max": 3, "spec_draft_n_max": 4}, "draft_max and spec_draft_n_max are the same"),
        ({"no_ddtree": "no"}, "no_ddtree must be True or False"),
        ({"ctx_sise": 1}, "did you mean 'ctx_size'"),
        ({"parallel": True}, "parallel must be a whole number from 1 to 256"),
        ({"spec_draft_p_min": float("nan")}, "must be a number from 0 to 1"),
        ({"spec_type": "auto,lookup"}, "at most one other drafter"),
        ({"spec_type": "draft-mtp,draft-simple"}, "at most one other drafter"),
        ({"kv_cache_dir": 3}, "must be a path"),
    ],
)
def test_a_wrong_keyword_is_named(keywords, said):
    with pytest.raises(StrettoError, match=said):
        Config.from_keywords(keywords)


def test_a_copy_keeps_the_other_settings():
    settings = Settings(target_devices=["cpu", "gpu"], target_layer_split=(3, 1), ctx_size=64)
    assert pickle.loads(pickle.dumps(settings)) == settings
    changed = settings.changed({"parallel": 2, "ctx_size": None})
    assert changed.non_default() == settings.non_default() | {"parallel": 2}
    assert changed.with_defaults("parallel") == settings

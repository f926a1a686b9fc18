"""What follows from the declaration of a setting: its check, its flag and its keywords."""

import pickle
from dataclasses import replace

import click
import pytest

from stretto import StrettoError
from stretto.base.settings import SETTINGS, Settings
from stretto.cli.inspect import inspect
from stretto.cli.run import run
from stretto.cli.serve import serve
from stretto.config import Config
from stretto.engine.prefix_cache import fingerprint
from stretto.formats.model_file import open_model
from stretto.keywords import ModelKeywords
from stretto.keywords import __main__ as writer
from stretto.planning.fitting import make_plan
from stretto.server.settings import ServerSettings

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


@pytest.mark.parametrize("command", [run, inspect, serve])
def test_every_long_flag_of_a_model_is_a_typed_keyword(command):
    of_the_command = {"named", "flagged", "system", "raw", "json_schema", "as_json", "hf_file"}
    of_the_command |= {"images", "no_markdown", "no_history", "dry_run", *ServerSettings.names()}
    options = [each for each in command.params if isinstance(each, click.Option)]
    for option in options:
        if option.expose_value and option.name not in of_the_command:
            flags = [flag for flag in option.opts + option.secondary_opts if flag[1] == "-"]
            keywords = {flag[2:].replace("-", "_") for flag in flags}
            assert keywords <= ModelKeywords.__optional_keys__
    assert Config.from_keywords(dict.fromkeys(ModelKeywords.__optional_keys__)).sampling == {}


def test_the_typed_keywords_are_current():
    assert writer.PATH.read_text() == writer.source(), "run `python -m stretto.keywords`"


def test_keywords_of_sampling_chat_and_templates(tmp_path):
    (tmp_path / "template").write_text("{{ messages }}")
    keywords = {"temp": 0, "n_predict": 5, "typical": 0.5, "no_cache_prompt": True}
    keywords |= {"reasoning": False, "chat_template_file": tmp_path / "template"}
    config = Config.from_keywords(keywords)
    expected = {"temperature": 0, "max_tokens": 5, "typical_p": 0.5, "cache_prompt": False}
    assert config.sampling == expected
    assert config.chat.reasoning == "off"
    assert config.settings.non_default() == {"chat_template": "{{ messages }}"}


def test_other_programs_settings_never_reach_the_engine():
    keywords = {"kv_offload": True, "load_mode": "MMAP", "moe_profile_adapt": "occurrence-sync"}
    config = Config.from_keywords(keywords)
    assert config.settings.non_default() == {"moe_profile_adapt": "on"}
    assert list(config.foreign.ignored) == ["--kv-offload", "--load-mode mmap"]
    assert Config.from_keywords({"load_mode": "mmap+mlock"}).settings.memory.load_mode == "mlock"


def test_a_setting_enters_the_fingerprint_of_pages_by_its_declaration(model_path, monkeypatch):
    file = open_model(model_path)

    def of(**values):
        settings = Settings(device="cpu", **values)
        return fingerprint(file, make_plan(file, settings), settings)

    before = of()
    assert of(parallel=2) == before
    monkeypatch.setitem(SETTINGS, "parallel", replace(SETTINGS["parallel"], changes_kv=True))
    assert of() == before
    assert len({before, of(parallel=2), of(parallel=3)}) == 3


def test_a_copy_keeps_the_other_settings():
    settings = Settings(target_devices=["cpu", "gpu"], target_layer_split=(3, 1), ctx_size=64)
    assert pickle.loads(pickle.dumps(settings)) == settings
    changed = settings.changed({"parallel": 2, "ctx_size": None})
    assert changed.non_default() == settings.non_default() | {"parallel": 2}
    assert changed.with_defaults("parallel") == settings

"""Any rule file or launch file is understood or refused, and never crashes."""

import json
from contextlib import suppress

import click
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from stretto import StrettoError
from stretto.cli import stretto as group
from stretto.cli.serve import serve
from stretto.compat import rules
from stretto.compat.flags import devices
from stretto.compat.flags.table import PROFILE_VARIABLES, ROWS, VARIABLES
from tests.support.fuzzing import documents, tries
from tests.support.rule_facts import NOW


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    return tmp_path_factory.mktemp("fuzz")


RULE_WORDS = ["context", "template", "{modelId}", "in", "eq", "gt", "contains", "_", "hiddenSize"]
ENTRIES = st.fixed_dictionaries(
    {"value": documents(RULE_WORDS)},
    optional={"match": st.dictionaries(st.sampled_from(list(rules.FACTS)), documents(RULE_WORDS))},
)


@tries(150)
@given(st.sampled_from(list(rules.DEFAULTS)), st.lists(ENTRIES, max_size=2), st.data())
def test_any_file_of_rules_decides_or_is_refused(scratch, name, table, data):
    text = json.dumps({name: [*table, *rules.DEFAULTS[name]]})
    slip = data.draw(st.sampled_from(["1", "9" * 5000, "[" * 900 + "]" * 900, "\0", "\udcff"]))
    (path := scratch / "rules.json").write_text(
        text.replace("1", slip, 1), errors="surrogateescape"
    )
    try:
        assert rules.Rules.load(path).decide(name, NOW).entry >= 0
    except StrettoError as error:
        assert path.name in str(error)


FLAGS = {*ROWS, *(flag for each in serve.params for flag in each.opts if flag.startswith("-"))}
FLAGS -= {"-h", "--help", "--help-all", "--usage", "--version", "--list-devices", "--log-file"}
NAMES = [name for row in (*VARIABLES, *PROFILE_VARIABLES) for name in row.patterns.split()]
VALUES = st.sampled_from(
    [
        *("", " ", "0", "1", "-1", "0.5", "nan", "inf", "1e999", "9" * 30, "9" * 5000, "²", "٣"),
        *("on", "off", "none", "all", "auto", "CUDA0,CUDA1", "0,0", "3-1", "0-99999999999", ","),
        *("${UNSET}", "${UNSET:-2}", "~nobody-at-all/x", "\ud800", "{", "[]", "a{9999999999}=CPU"),
        *("(" * 2000 + "=CPU", "[" * 2000, "1+inf", "0xf", "a/b:c", 7, 0.5, True),
    ]
)


@tries(150)
@given(
    st.dictionaries(st.sampled_from(sorted(FLAGS)), st.lists(VALUES, max_size=1), max_size=2),
    st.dictionaries(st.sampled_from(NAMES), VALUES, max_size=1),
    st.just({}) | st.dictionaries(st.sampled_from(["argv", "environment", "x"]), documents(["-t"])),
    st.integers(0, 2),
)
@example({"--override-tensor": ["a{9999999999}=CPU"]}, {}, {}, 0)
@example({"--api-key-file": ["\ud800"]}, {}, {}, 0)
def test_any_launch_file_resolves_or_is_refused(scratch, flags, environment, changes, gpus):
    words = ["-m", "m.gguf", *(word for flag, value in flags.items() for word in (flag, *value))]
    profile = {"argv": words, "environment": environment} | changes
    (path := scratch / "launch.json").write_text(json.dumps({"chat": profile}))
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(scratch)
        patch.setattr(devices, "hardware_gpus", lambda: gpus)
        patch.setattr("stretto.cli.serve.hardware_gpus", lambda: gpus)
        with suppress(StrettoError, click.ClickException, OSError):  # Each is told in one line.
            group(["serve", "--dry-run", "--launch", str(path)], standalone_mode=False)

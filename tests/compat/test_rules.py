"""Execution rules: what they mean, and how a wrong file is refused."""

import json
from itertools import product

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stretto import StrettoError
from stretto.backends.gpu.submit_policy import ModelFacts, StepFacts, SubmitPolicy
from stretto.base.settings import GpuSettings
from stretto.compat.rules import DEFAULTS, FACTS, Rules
from stretto.compat.submit_rules import RulePolicy
from tests.support.commands import refusal, stretto
from tests.support.rule_facts import NOW

CAP = "maxBatchDecodeTokens"


def table(match, value=7):
    return {CAP: [{"match": match, "value": value}, {"match": {}, "value": None}]}


@pytest.mark.parametrize(
    ("match", "holds"),
    [
        ({"numLayers": 1, "debug": False}, True),
        ({"numLayers": True}, False),
        ({"debug": 0}, False),
        ({"debug": {"neq": None}}, True),
        ({"numLayers": {"gt": 0, "lte": 1}}, True),
        ({"numLayers": {"gte": 1, "lt": 1}}, False),
        ({"numLayers": {"in": [True, 2]}}, False),
        ({"modelId": {"in": ["a", "tiny-q4"], "eq": "tiny-q4"}}, True),
        ({"modelId": {"startsWith": ["x", "ti"], "endsWith": "q4", "contains": "y-"}}, True),
        ({"modelId": {"contains": ["x", "Y"]}, "_comment": "no"}, False),
    ],
)
def test_the_first_entry_that_matches_decides(match, holds):
    decision = Rules(table(match)).decide(CAP, NOW)
    assert (decision.value, decision.entry) == ((7, 0) if holds else (None, 1))


def test_a_value_may_come_from_the_facts():
    assert Rules(table({}, {"context": "numLayers"})).decide(CAP, NOW).value == 1
    rules = Rules({"finitenessFallbackActivationDtype": [{"value": {"template": "f{batchSize}"}}]})
    assert rules.decide("finitenessFallbackActivationDtype", NOW | {"batchSize": 32}).value == "f32"


@pytest.mark.parametrize(
    ("tables", "said"),
    [
        (table({"numLayer": 1}), "unknown fact 'numLayer'; did you mean 'numLayers'"),
        (table({"numLayer": {}}), "unknown fact"),
        (table({"numLayers": {"ge": 1}}), r"\[0\].numLayers has the unknown operator 'ge'"),
        (table({"modelId": {"gt": 1}}), "cannot be tested"),
        (table({"numLayers": {"gte": float("nan")}}), "cannot be tested"),
        (table({"numLayers": [1]}), "cannot be tested"),
        (table({}, 0), "positive whole number or null"),
        (table({}, {"context": "layers"}), "unknown fact"),
        ({"maxBatchTokens": []}, "unknown rule"),
        ({CAP: [{"when": {}, "value": 1}]}, "unknown key 'when'"),
        ({CAP: [{"match": {"debug": True}, "value": 1}]}, "no entry that matches"),
    ],
)
def test_a_mistake_is_named(tables, said):
    with pytest.raises(StrettoError, match=said):
        Rules(tables).decide(CAP, NOW)


WORDS = st.sampled_from(["match", "value", "context", "template", "in", "gt", "contains", *FACTS])
ANYTHING = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | WORDS,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(WORDS, inner, max_size=2),
    max_leaves=6,
)


@given(st.sampled_from(list(DEFAULTS)), ANYTHING, ANYTHING, st.booleans())
def test_any_table_decides_or_is_refused(name, match, value, is_entry):
    try:
        rules = Rules({name: [{"match": match, "value": value}] if is_entry else match})
        assert rules.decide(name, NOW).entry == 0 or not is_entry
    except StrettoError as error:
        assert name in str(error)


def test_the_default_tables_decide_as_the_built_in_policy_does():
    def decisions(policy, step):
        methods = [policy.batches_decode, policy.allows_burst, policy.burst_cap, policy.burst_steps]
        methods += [policy.prefill_chunk_layers, policy.retries_in_f32]
        return [policy.batches_profile(), *(method(step) for method in methods)]

    switch = (None, False)
    for size, on_gpu, batching, sampling, burst, rows, overflowed in product(
        (5119, 5120), (True, False), switch, switch, (1, 4), (128, 129), (True, False)
    ):
        model = ModelFacts(hidden_size=size, on_gpu=on_gpu)
        given = GpuSettings(
            command_batching=batching, backend_sampling=sampling, decode_burst=burst
        )
        step = StepFacts(rows, follows_overflow=overflowed)
        expected = decisions(SubmitPolicy(model, given), step)
        assert decisions(RulePolicy(Rules({}), model, given), step) == expected


def test_inspect_says_which_entry_matched_and_why(model_path, tmp_path):
    path = tmp_path / "rules.json"
    text = json.dumps(table({"numLayers": {"gte": 48}}) | {"$schema": "x"}, indent=1)
    path.write_text(text, encoding="utf-8-sig", newline="\r\n")
    rules = json.loads(stretto("inspect", model_path, "--rules", path, "--json").stdout)["rules"]
    assert rules.keys() == DEFAULTS.keys()
    reason = "it always matches; not 0, as numLayers is 2"
    assert rules[CAP] == {"value": None, "entry": 1, "reason": reason, "source": str(path)}
    path.write_text("[" * 100_000)
    assert "not valid JSON" in refusal("inspect", model_path, "--rules", path)

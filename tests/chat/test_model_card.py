"""Reading a model card."""

import json

import pytest

from stretto.base.errors import InputError
from stretto.chat.model_card import read_card


def card_with(folder, encoding="utf-8", **keys):
    path = folder / "card.json"
    path.write_text(json.dumps(keys, ensure_ascii=False), encoding)
    return read_card("any", path)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_a_card_may_have_any_encoding_nulls_and_notes(tmp_path, encoding):
    keys = {"thinking_terminator_hint": "Voilà", "max_tokens": None, "notes": ["a"]}
    card = card_with(tmp_path, encoding, sampling={"repetition_penalty": 1.5}, **keys)
    assert card.thinking_terminator_hint == "Voilà"
    assert {k: v for k, v in card.options().items() if v is not None} == {"repeat_penalty": 1.5}


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ({"max_tokens": 0}, "max_tokens should be greater than or equal to 1, not 0"),
        ({"max_tokens": "9"}, "max_tokens should be a valid integer"),
        ({"reasoning_effort_tiers": {"low": -1}}, "reasoning_effort_tiers.low should"),
        ({"sampling": {"top_p": 7}}, "in sampling, top_p must be"),
    ],
)
def test_a_mistake_names_the_card_and_the_key(tmp_path, keys, said):
    with pytest.raises(InputError, match=f"card.json: {said}"):
        card_with(tmp_path, **keys)


def test_a_key_without_effect_is_announced(tmp_path, caplog):
    card_with(tmp_path, sampling={"repeat_penalty": 1.5}, reasoning_effort_tiers={"xhigh": 5})
    assert "sampling.repeat_penalty has no effect" in caplog.text
    assert "reasoning_effort_tiers.xhigh has no effect" in caplog.text

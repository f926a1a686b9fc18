"""Samplers on a GPU, where several decode steps may be queued before their tokens are read."""

import pytest

from stretto import LLM
from tests.support import gpus
from tests.support.tiny import FIXTURES

pytestmark = pytest.mark.gpu

BASE = {"logit_bias": dict.fromkeys(range(100, 105), 9), "max_tokens": 16, "seed": 1}
SAMPLERS = [
    {},
    {"xtc_probability": 0.5, "typical_p": 0.9, "top_n_sigma": 3},
    {"dry_multiplier": 2, "dry_allowed_length": 1},
]


@pytest.fixture(autouse=True)
def needs_a_gpu():
    gpus.adapter()


def answers(**settings):
    model = FIXTURES / "qwen3/peer.gguf"
    with LLM(model, device="gpu", spec_type="none", ctx_size=64, **settings) as llm:
        return [tuple(llm.generate([100, 101], **BASE | each).tokens) for each in SAMPLERS]


def test_bursts_give_the_tokens_of_single_steps():
    single_steps = answers(decode_burst=1, decode_overlap=False)
    assert len(set(single_steps)) == len(SAMPLERS)
    assert answers(decode_burst=4) == single_steps

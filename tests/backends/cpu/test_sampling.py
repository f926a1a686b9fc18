"""The sampling kernel against its definition, and the definition against probability."""

import math

import numpy as np
import pytest

from stretto.backends.cpu.program import CpuProgram
from stretto.graph.ops import Input, Sample
from stretto.graph.program import Graph
from stretto.graph.sampling import Filter, SamplingParams, Slot, noise_key
from stretto.jit.pool import ThreadPool
from stretto.jit.targets import choose_target
from tests.support.programs import limits_for, run, run_both, span
from tests.support.sampling import rows_with_every_filter

pytestmark = pytest.mark.usefixtures("guard_pages")

TEMPERATURE_FIRST = (Filter.TEMPERATURE, Filter.TOP_P)


def sampling(logits, draws):
    given = Input(logits.shape[1], is_gathered=True)
    graph = Graph({"sample": Sample(given)}, {"logits": given})
    limits = limits_for(graph, len(draws))
    step = [span(limits, [0] * len(draws), wanted=dict(enumerate(draws)))]
    return graph, limits, [(step, {"logits": logits.astype(np.float32)})]


def tokens_drawn(logits, draws):
    graph, limits, steps = sampling(np.tile(logits, (len(draws), 1)), draws)
    (result,) = run(CpuProgram(graph, limits, choose_target("native"), ThreadPool(2)), steps)
    return result["sample"][:, Slot.TOKEN].astype(int)


@pytest.mark.parametrize("width", [5, 1000, 4099])
def test_the_kernel_draws_what_the_definition_draws(width, target, rng):
    logits = rng.standard_normal((150, width)) * rng.choice([0.3, 3, 10], (150, 1))
    logits[::5] = logits[::5].round()  # ties
    draws = [
        SamplingParams(
            {
                int(t): (rng.choice([1, 1.5]), rng.choice([-math.inf, -1, 4]))
                for t in row.argsort()[-2:]
            },
            top_k=int(rng.choice([0, 1, 3, 40, 256, 700, 10**6])),
            top_p=rng.choice([1, 0.9, 0.31, 0]),
            min_p=rng.choice([0, 0.05, 1]),
            temperature=rng.choice([0, 0.7, 2, 2]),
            key=noise_key(1, position),
            alternatives=[None, 0, 3, 20][position % 4],
        )
        for position, row in enumerate(logits)
    ]
    graph, limits, steps = sampling(logits, draws)
    ((actual, expected),) = run_both(graph, limits, target, steps)
    # Log-probabilities reach -100, where an ulp is 8e-6. Ids are whole, so they must be equal.
    np.testing.assert_allclose(actual["sample"], expected["sample"], rtol=0, atol=2e-5)


@pytest.mark.parametrize("width", [5, 1000, 4099])
def test_every_filter_in_any_order(width, target, rng):
    graph, limits, steps = sampling(*rows_with_every_filter(rng, 400, width))
    ((actual, expected),) = run_both(graph, limits, target, steps)
    assert actual["sample"][:, Slot.TOKEN].tolist() == expected["sample"][:, Slot.TOKEN].tolist()


@pytest.mark.parametrize(
    ("settings", "weights"),
    [
        ({"temperature": 1}, [8, 1, 16, 4, 2, 1]),
        ({"temperature": 0.5}, [64, 1, 256, 16, 4, 1]),
        ({"temperature": 1, "top_k": 3}, [8, 0, 16, 4, 0, 0]),
        ({"temperature": 0.5, "top_p": 0.8}, [64, 0, 256, 16, 0, 0]),
        ({"temperature": 1, "top_k": 3, "top_p": 0.8}, [8, 0, 16, 0, 0, 0]),
        ({"temperature": 1, "min_p": 0.1}, [8, 0, 16, 4, 2, 0]),
        ({"temperature": 1, "adjustments": {2: (2, 0), 0: (1, -math.inf)}}, [0, 1, 4, 4, 2, 1]),
        # The logits' standard deviation is 1.03, and the expected logit is ln 8.35.
        ({"temperature": 1, "top_n_sigma": 1.5}, [8, 0, 16, 4, 0, 0]),
        ({"temperature": 1, "typical_p": 0.2}, [8, 0, 0, 0, 0, 0]),
        ({"temperature": 1, "typical_p": 0.3}, [8, 0, 16, 0, 0, 0]),
        ({"temperature": 1, "xtc_probability": 1}, [0, 1, 0, 4, 2, 1]),
        ({"temperature": 1, "xtc_probability": 0.5}, [8, 5, 16, 20, 10, 5]),
        ({"temperature": 1, "xtc_probability": 1, "min_keep": 5}, [8, 1, 16, 4, 2, 1]),
        ({"temperature": 0, "xtc_probability": 1}, [0, 0, 0, 1, 0, 0]),
        ({"temperature": 1, "top_p": 0.1, "min_keep": 2}, [8, 0, 16, 0, 0, 0]),
        ({"temperature": 0.5, "top_p": 0.8, "order": TEMPERATURE_FIRST}, [64, 0, 256, 0, 0, 0]),
    ],
)
def test_tokens_follow_the_distribution(settings, weights):
    keys = [noise_key(seed, position) for seed in range(100) for position in range(200)]
    drawn = tokens_drawn(
        np.log([8, 1, 16, 4, 2, 1]), [SamplingParams(key=key, **settings) for key in keys]
    )
    p = np.array(weights) / sum(weights)
    deviation = np.sqrt(len(keys) * p * (1 - p))
    assert (np.abs(np.bincount(drawn, minlength=6) - len(keys) * p) <= 4 * deviation).all()


@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_logits_that_are_not_numbers_draw_nothing(bad):
    draws = [SamplingParams(), SamplingParams(temperature=1, top_k=2, top_p=0.5, alternatives=2)]
    assert tokens_drawn(np.array([1, bad, 2]), draws).tolist() == [-1, -1]


def test_adjustments_count_in_blocks_that_top_k_would_skip(rng):
    logits = rng.standard_normal(4099)
    worst, *_, second, best = logits.argsort().tolist()
    draws = [
        SamplingParams({worst: (1, 20)}),
        SamplingParams({4098: (1, 20)}, temperature=1, top_k=2),
        SamplingParams({best: (1, -20)}),
        SamplingParams({best: (1, -20)}, temperature=1, top_k=1),
    ]
    assert tokens_drawn(logits, draws).tolist() == [worst, 4098, second, second]


def test_banning_every_token_draws_nothing():
    banned = dict.fromkeys(range(3), (1, -math.inf))
    assert tokens_drawn(np.zeros(3), [SamplingParams(banned, temperature=1)]).tolist() == [-1]

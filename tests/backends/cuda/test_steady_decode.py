"""Steady decode is one graph launch for a step or a burst, and allocates nothing."""

from contextlib import closing
from dataclasses import replace

import pytest

from stretto.base.options import Options
from stretto.bench.random_llama import MINIATURE, random_llama
from stretto.engine.request import Request
from stretto.loading import load_model
from tests.support.cuda.installing import installed

TOKENS = 17  # The prompt's step yields the first.
STEADY_CALLS = {
    "cuCtxSetCurrent",
    "cuMemcpyHtoDAsync_v2",
    "cuGraphLaunch",
    "cuEventRecord",
    "cuEventSynchronize",
}


def last_request(fake, folder, *, layers, requests, **keywords):
    """The driver's calls, and the kernels that ran, for the last of some equal requests."""
    file = random_llama(folder, replace(MINIATURE, layers=layers, hidden_size=128))
    keywords |= {"device": "cuda", "spec_type": "none", "ctx_size": 64, "threads": 1}
    options = Options(max_tokens=TOKENS, ignore_eos=True, cache_prompt=False, seed=0)
    with closing(load_model(file, keywords)) as model:
        for _ in range(requests):
            fake.calls.clear()
            fake.launches.clear()
            assert len(model.engine.complete(Request([5], options)).tokens) == TOKENS
        return fake.calls.copy(), list(fake.launches)


@pytest.mark.parametrize("burst", [1, 4])
def test_a_step_or_a_burst_is_one_launch_of_a_graph(burst, tmp_path):
    with installed(interprets=False) as fake:
        calls, _ = last_request(fake, tmp_path, layers=1, requests=8, decode_burst=burst)
    assert calls["cuGraphLaunch"] == 1 + (TOKENS - 1) // burst
    assert set(calls) <= STEADY_CALLS


def test_a_dense_layer_is_at_most_eight_kernels(tmp_path):
    with installed(check_races=False) as fake:
        two, three = (last_request(fake, tmp_path, layers=n, requests=1)[1] for n in (2, 3))
    assert 0 < len(three) - len(two) <= 8 * TOKENS

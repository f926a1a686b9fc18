"""The search and its error feedback, judged through the gguf package's reading of the blocks."""

from dataclasses import replace

import numpy as np
import pytest

from stretto.formats.blocks import Source
from stretto.formats.packing import pack
from stretto.formats.weights import FORMATS
from stretto.jit import kernel, memory
from stretto.quantisers import feedback, rows
from stretto.quantisers.feedback import Feedback
from stretto.quantisers.hessians import Hessian
from stretto.quantisers.kernel import QuantiseBlocks
from stretto.quantisers.searches import SEARCHES
from tests.support.tiers import slow_except
from tests.support.tiny import oracle_values

# The relative squared error of ggml_quantize_chunk, without an importance matrix, on `weights`.
GGML_ERRORS = {
    "Q2_K": 0.0942,
    "Q3_K": 0.0254,
    "Q4_K": 0.00566,
    "Q5_K": 0.00145,
    "Q6_K": 0.000357,
    "IQ4_XS": 0.00643,
    "IQ4_NL": 0.00632,
    "Q4_0": 0.00852,
    "Q5_0": 0.00214,
    "Q5_1": 0.00156,
    "Q8_0": 3.35e-05,
}


def weights(rows=37, columns=512):
    return (0.02 * np.random.default_rng(0).standard_t(12, (rows, columns))).astype(np.float32)


def errors(blocks, name, values):
    return oracle_values(blocks, name) - values


@pytest.mark.parametrize("name", SEARCHES)
def test_packing_undoes_unpacking(name, rng):
    format = FORMATS[name]
    data = rng.integers(0, 256, (50, format.size), np.uint8)
    words = np.pad(data, ((0, 0), (0, -format.size % 4))).view("<u4")
    block = format.unpack(Source(lambda index: words[:, index], None))
    if format.has_minimum:  # `unpack` gives what is added, and `pack` takes what is subtracted.
        block = replace(block, minimum=block.minimum ^ 0x8000)
    np.testing.assert_array_equal(np.stack(pack(format, block), axis=1), words)


@pytest.mark.parametrize("name", SEARCHES)
def test_the_search_errs_less_than_ggml(name):
    values = weights()
    error = errors(rows.quantise(values, FORMATS[name]), name, values)
    assert (error**2).sum() / (values**2).sum() < GGML_ERRORS[name]


@pytest.mark.parametrize("name", SEARCHES)
def test_odd_rows_are_kept_about_as_well_as_usual_ones(name):
    usual = weights(1)[0]
    spike = usual.copy()
    spike[7] = 50
    kinds = [0 * usual, 0 * usual + 0.3, 0 * usual - 0.3, abs(usual), -abs(usual), 1 + usual, spike]
    values = np.stack([*kinds, 0.01 * usual, 6e4 * usual / abs(usual).max()])
    error = errors(rows.quantise(values, FORMATS[name]), name, values)
    assert ((error**2).sum(axis=1) <= 3 * GGML_ERRORS[name] * (values**2).sum(axis=1)).all()


@pytest.mark.parametrize("name", ["Q2_K", "Q3_K", "Q4_0"])
def test_important_columns_err_less(name, rng):
    values = weights()
    importance = rng.lognormal(0, 2, values.shape[1]).astype(np.float32)
    importance[:300] *= rng.integers(0, 2, 300)
    plain, weighed = (
        (errors(rows.quantise(values, FORMATS[name], given), name, values) ** 2 * importance).sum()
        for given in (np.ones_like(importance), importance)
    )
    assert weighed < 0.7 * plain


def test_rounding_does_not_shrink_the_weights():
    values = weights()
    even = np.ones(values.shape[1], np.float32)
    rounded = oracle_values(rows.quantise(values, FORMATS["Q2_K"], even), "Q2_K")
    assert (rounded * values).sum() / (values**2).sum() == pytest.approx(1, abs=0.005)


def test_without_an_importance_unusually_small_columns_are_spared():
    values = weights(300)
    values[:, ::32] *= 0.1
    guessed, even = (
        (errors(rows.quantise(values, FORMATS["Q4_K"], given), "Q4_K", values)[:, ::32] ** 2).sum()
        for given in (None, np.ones(512, np.float32))
    )
    assert guessed < 0.7 * even


@pytest.mark.parametrize("name", slow_except(SEARCHES, "Q2_K", "Q6_K", "Q4_0"))
def test_feedback_beats_importance_on_other_rows_of_correlated_inputs(name, rng, monkeypatch):
    monkeypatch.setattr(feedback, "MAX_SPAN", 512)
    values = weights(columns=768)
    format = FORMATS[name]
    x = 0.3 * rng.standard_normal((3000, 24)) @ rng.standard_normal((24, 768))
    x = (x + 0.3 * rng.standard_normal(x.shape)) * rng.lognormal(0, 0.7, 768)
    seen, unseen = np.split(x.astype(np.float32), [2500])
    hessian = Hessian(768)
    hessian.add(seen)
    spans = [Feedback.of(span, format) for span in hessian.damped()]
    assert [len(span.order) for span in spans] == [256, 512]
    fed_back = rows.quantise_with_feedback(values, format, spans)
    weighed = rows.quantise(values, format, (seen**2).mean(axis=0))
    ours, plain = (((errors(b, name, values) @ unseen.T) ** 2).sum() for b in (fed_back, weighed))
    assert ours < 0.5 * plain


def test_damping_lifts_weak_columns_and_keeps_the_lead_of_strong_ones(rng):
    x = rng.standard_normal((1024, 256), np.float32)
    x[:, 0] *= 10
    x[:, 1] /= 30
    hessian = Hessian(256)
    hessian.add(x)
    (damped,) = hessian.damped()
    strong, weak = damped.diagonal()[:2] / np.median(damped.diagonal())
    assert 85 < strong < 115
    assert 10 / 900 < weak < 0.1


def test_massive_columns_that_move_together_cancel_their_errors(rng):
    """A few neurons fire at the first token, thousands of times more strongly than any other."""
    x = rng.standard_normal((1024, 256), np.float32)
    x[::64, 5::50] = 20_000 * rng.uniform(0.5, 1, 6)
    hessian = Hessian(256)
    hessian.add(x)
    values = weights(columns=256)
    format = FORMATS["Q3_K"]
    spans = [Feedback.of(span, format) for span in hessian.damped()]
    error = errors(rows.quantise_with_feedback(values, format, spans), "Q3_K", values)
    apart = ((error * x[0]) ** 2).sum()
    assert ((error @ x[0]) ** 2).sum() < 0.15 * apart


@pytest.mark.parametrize("name", ["Q4_K", "IQ4_NL"])
def test_a_row_gets_the_same_blocks_anywhere_and_no_buffer_is_overrun(name, target, guard_pages):
    format = FORMATS[name]
    values = memory.allocate((19, 512), np.float32)
    values[:] = weights(19)
    importance = memory.allocate(512, np.float32)
    importance[:] = 1
    blocks = 512 // format.length
    out = memory.allocate((19, blocks * format.size))
    compiled = kernel.compile_kernel(QuantiseBlocks(format, SEARCHES[name]), target)
    compiled.bind(
        values=values, importance=importance, out=out, rows=19, columns=512, blocks=blocks
    )(0)
    alone = np.vstack([rows.quantise(row[None], format, importance) for row in values])
    if target.fused_multiply_add:
        np.testing.assert_array_equal(out, alone)
    else:
        ours, usual = ((errors(each, name, values) ** 2).sum() for each in (out, alone))
        assert ours == pytest.approx(usual, rel=0.01)

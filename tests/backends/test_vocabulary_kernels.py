import numpy as np
import pytest
from reference import filtered, log_softmax

from oddsmith.backends.native.kernels import Kernels, supported_isas
from oddsmith.backends.native.sampler import Draw, Vocabulary

SIZES = [1, 3, 17, 513, 50257]


@pytest.fixture(scope="module", params=supported_isas())
def vocabulary(request):
    return Vocabulary(Kernels(2, request.param))


def rows_of(size):
    """Peaked, flat, full of ties, ascending, and mostly masked."""
    noise = np.random.default_rng(size).standard_normal(size, np.float32)
    masked = np.where(noise > 0.5, noise, -np.inf)
    masked[-1] = 0
    return [noise * 6 - 100, noise * 0.1, np.round(noise * 2), np.sort(noise), masked]


@pytest.mark.parametrize("size", SIZES)
def test_summary(vocabulary, size):
    rows, token = rows_of(size), size // 2
    for k in {0, 1, min(size, 20), size // 2, size}:
        summary = vocabulary.summarize(rows, [token] * len(rows), k)
        for i, row in enumerate(rows):
            logprobs, best = log_softmax(row), np.argsort(-row, kind="stable")[:k]
            finite = logprobs[np.isfinite(logprobs)]
            assert (summary.peaks[i], summary.logits[i]) == (row.max(), row[token])
            assert summary.log_totals[i] == pytest.approx(-logprobs.max(), abs=2e-6)
            assert summary.entropies[i] == pytest.approx(-(np.exp(finite) * finite).sum(), abs=4e-6)
            assert summary.ranks[i] == (row >= row[token]).sum()
            np.testing.assert_array_equal(summary.top_ids[i], best)
            np.testing.assert_array_equal(summary.top_logits[i], row[best])


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize(
    ("temperature", "min_p", "top_k", "top_p"),
    [
        (1, 0, 0, 1),
        (0.01, 0, 0, 1),
        (0.8, 0, 0, 0.95),
        (2, 0, 5, 1),
        (1, 0.1, 0, 1),
        (1.3, 0.01, 40, 0.7),
        (1, 0, 0, 1e-7),
    ],
)
def test_draw_inverts_the_filtered_distribution(vocabulary, size, temperature, min_p, top_k, top_p):
    for row in rows_of(size):
        expected = filtered(row, temperature, min_p, top_k, top_p)
        running = np.concatenate([[0], np.cumsum(np.exp(log_softmax(expected)))])
        for uniform in (0, 0.3, 0.9, 1 - 2**-53):
            rewritten = row.copy()
            (token,) = vocabulary.draw([rewritten], [Draw(temperature, min_p, top_k, top_p, uniform, True)])
            np.testing.assert_allclose(rewritten, expected, rtol=1e-6)
            assert np.isfinite(expected[token])
            assert running[token] - 1e-5 <= uniform <= running[token + 1] + 1e-5


@pytest.mark.parametrize("size", SIZES)
def test_greedy_takes_the_first_of_the_best(vocabulary, size):
    rows = rows_of(size)
    assert vocabulary.draw(rows, [Draw(0, 0, 0, 1, 0.5, False)] * len(rows)) == [row.argmax() for row in rows]


@pytest.mark.parametrize("size", SIZES)
def test_a_row_without_a_softmax_is_flagged(vocabulary, size):
    rows = [np.full(size, -np.inf, np.float32)]
    for place in (0, size // 2, size - 1):
        for value in (np.nan, np.inf):
            rows.append(rows_of(size)[0])
            rows[-1][place] = value
    for draw in (Draw(0, 0, 0, 1, 0.5, False), Draw(1, 0.1, 2, 0.5, 0.5, False)):
        assert vocabulary.draw(rows, [draw] * len(rows)) == [-1] * len(rows)
    assert np.isnan(vocabulary.summarize(rows, [0] * len(rows), min(size, 2)).log_totals).all()


@pytest.mark.parametrize("size", SIZES)
def test_mask(vocabulary, size):
    row, allowed = rows_of(size)[0], np.random.default_rng(0).random(size) < 0.5
    expected = np.where(allowed, row, -np.inf)
    vocabulary.mask(row, np.packbits(allowed, bitorder="little").tobytes())
    np.testing.assert_array_equal(row, expected)

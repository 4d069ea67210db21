"""The sampler's primitives against plain NumPy: on each instruction set, and on PyTorch's best device."""

import importlib

import numpy as np
import pytest
from reference import filtered, log_softmax

from oddsmith.backends.native.kernels import Kernels, supported_isas
from oddsmith.backends.native.sampler import NativeSampler
from oddsmith.backends.sampler import Bias, Counts, Draw, Edits, Repetition

SIZES = [1, 3, 17, 513, 50257]


class OnTorch:
    """Takes and gives NumPy rows, as the native sampler does."""

    def __init__(self):
        self.torch = pytest.importorskip("torch")
        self.sampler = importlib.import_module("oddsmith.backends.torch.sampler").TorchSampler()

    def on_device(self, rows):
        return [self.torch.tensor(row, device="cuda" if self.torch.cuda.is_available() else "cpu") for row in rows]

    def edited(self, rows, edits):
        return self.sampler.to_host(self.sampler.edited(self.on_device(rows), edits))

    def summarize(self, rows, tokens, k):
        return self.sampler.summarize(self.on_device(rows), tokens, k)

    def ranks(self, rows, logits):
        return self.sampler.ranks(self.on_device(rows), logits)

    def draw(self, rows, draws):
        tokens = self.sampler.draw(tensors := self.on_device(rows), draws)
        for row, rewritten in zip(rows, self.sampler.to_host(tensors), strict=True):
            row[:] = rewritten
        return tokens


@pytest.fixture(scope="module", params=[*supported_isas(), "torch"])
def sampler(request):
    return OnTorch() if request.param == "torch" else NativeSampler(Kernels(2, request.param))


def rows_of(size):
    """Peaked, flat, full of ties, ascending, and mostly masked."""
    noise = np.random.default_rng(size).standard_normal(size, np.float32)
    masked = np.where(noise > 0.5, noise, -np.inf)
    masked[-1] = 0
    return [noise * 6 - 100, noise * 0.1, np.round(noise * 2), np.sort(noise), masked]


@pytest.mark.parametrize("size", SIZES)
def test_ranks(sampler, size):
    rows = np.array(rows_of(size), np.float32)
    logits = rows[:, np.random.default_rng(0).integers(size, size=7)]
    expected = [size - np.searchsorted(np.sort(row), own) for row, own in zip(rows, logits, strict=True)]
    np.testing.assert_array_equal(sampler.ranks(list(rows), logits), expected)


@pytest.mark.parametrize("size", SIZES)
def test_summary(sampler, size):
    rows, token = rows_of(size), size // 2
    for k in {0, 1, min(size, 20), size // 2, size}:
        summary = sampler.summarize(rows, [token] * len(rows), k)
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
def test_draw_inverts_the_filtered_distribution(sampler, size, temperature, min_p, top_k, top_p):
    for row in rows_of(size):
        expected = filtered(row, temperature, min_p, top_k, top_p)
        running = np.concatenate([[0], np.cumsum(np.exp(log_softmax(expected)))])
        for uniform in (0, 0.3, 0.9, 1 - 2**-53):
            rewritten = row.copy()
            (token,) = sampler.draw([rewritten], [Draw(temperature, min_p, top_k, top_p, uniform, True)])
            np.testing.assert_allclose(rewritten, expected, rtol=1e-6)
            assert np.isfinite(expected[token])
            assert running[token] - 1e-5 <= uniform <= running[token + 1] + 1e-5


@pytest.mark.parametrize("size", SIZES)
def test_greedy_takes_the_first_of_the_best(sampler, size):
    rows = rows_of(size)
    assert sampler.draw(rows, [Draw(0, 0, 0, 1, 0.5, False)] * len(rows)) == [row.argmax() for row in rows]


@pytest.mark.parametrize("size", SIZES)
def test_a_row_without_a_softmax_is_flagged(sampler, size):
    rows = [np.full(size, -np.inf, np.float32)]
    for place in (0, size // 2, size - 1):
        for value in (np.nan, np.inf):
            rows.append(rows_of(size)[0])
            rows[-1][place] = value
    for draw in (Draw(0, 0, 0, 1, 0.5, False), Draw(1, 0.1, 2, 0.5, 0.5, False)):
        assert sampler.draw(rows, [draw] * len(rows)) == [-1] * len(rows)
    assert np.isnan(sampler.summarize(rows, [0] * len(rows), min(size, 2)).log_totals).all()


@pytest.mark.parametrize("size", SIZES)
def test_mask(sampler, size):
    row, allowed = rows_of(size)[0], np.random.default_rng(0).random(size) < 0.5
    expected = np.where(allowed, row, -np.inf)
    (masked,) = sampler.edited([row], [Edits(allowed=[np.packbits(allowed, bitorder="little").tobytes()])])
    np.testing.assert_array_equal(masked, expected)


def test_each_row_gets_its_own_edits(sampler):
    row, ids, inf = np.float32([4, -4, 2, 0]), np.array, np.inf
    cases = [
        (Edits(), row),
        (Edits(Bias(ids([1, 3]), np.float32([8, -1])), Repetition(ids([0, 1, 1, 3]), 2)), [2, 2, 2, -2]),
        (
            Edits(repetition=Repetition(ids([1]), 4), counts=Counts(ids([1, 2]), np.float32([1, 3]), 0.5, 1)),
            [4, -17.5, -0.5, 0],
        ),
        (Edits(allowed=[b"\x07", b"\x0e"], banned=[ids([2])]), [-inf, -4, -inf, -inf]),
        (Edits(postponed=[ids([0, 1]), ids([2, 3])]), [-inf, -inf, 2, 0]),
        (Edits(allowed=[b"\x01"], postponed=[ids([0])]), [4, -inf, -inf, -inf]),
    ]
    edited = sampler.edited([row] * len(cases), [edits for edits, _ in cases])
    np.testing.assert_array_equal(edited, [expected for _, expected in cases])


def test_a_row_has_the_same_results_alone_and_in_a_batch(sampler):
    rows = rows_of(50257)
    draws = [
        Draw(0.7 * (i % 3), 0.01 * (i % 2), 30 * (i == 2), 1 - 0.1 * (i > 2), 0.6, False) for i in range(len(rows))
    ]
    summary, tokens = sampler.summarize(rows, [5] * len(rows), 3), sampler.draw(rows, draws)
    for i, row in enumerate(rows):
        assert sampler.draw([row], [draws[i]]) == [tokens[i]]
        for alone, together in zip(sampler.summarize([row], [5], 3), summary, strict=True):
            np.testing.assert_array_equal(alone[0], together[i])

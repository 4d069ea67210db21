"""The Triton kernels: on a GPU if there is one, else under Triton's interpreter."""

import itertools
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from reference import ACTIVATIONS, ATTENTION_SHAPES, plain_attention

from oddsmith.backends.interface import Batch, Span
from oddsmith.backends.paging import CacheLayout, Formats, KVPages, lay_out
from oddsmith.backends.weights import FloatWeight

pytest.importorskip("triton")
from oddsmith.backends.torch.cuda.backend import CudaBackend
from oddsmith.backends.torch.cuda.matmul import usable_tiles

ON_GPU = torch.cuda.is_available()
needs_gpu = pytest.mark.skipif(not ON_GPU, reason="There is no GPU.")
# The interpreter cannot multiply bfloat16 numbers.
FORMATS = [pytest.param("bfloat16", marks=needs_gpu), "float16", "float32"]


@pytest.fixture(scope="module")
def backend():
    return CudaBackend("cuda" if ON_GPU else "cpu", "float32", "float32")


def normal(backend, *shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(backend.device)


def stored_as(format, values):
    stored = values.to("cpu", getattr(torch, format))
    data = stored.view(torch.int16).numpy().view(np.uint16) if format == "bfloat16" else stored.numpy()
    return FloatWeight(format, data), stored.double().numpy()


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(("outputs", "inputs"), [(7, 3), (33, 130), pytest.param(300, 8192, marks=needs_gpu)])
def test_linear(backend, format, outputs, inputs):
    weight, exact = stored_as(format, normal(backend, outputs, inputs))
    bias, x = normal(backend, outputs).cpu().numpy(), normal(backend, 70, inputs, seed=1)
    layer, wide = backend.linear([weight], bias), x.double().cpu().numpy()
    together = layer(x)
    bound = 2**-21 * (np.abs(wide) @ np.abs(exact).T + np.abs(bias))
    assert (np.abs(together.cpu().numpy() - (wide @ exact.T + bias)) <= bound).all()
    total = normal(backend, 70, outputs, seed=2)
    assert torch.equal(layer.add_to(total.clone(), x), total + together)
    if ON_GPU:  # The interpreter's products are NumPy's, whose order is its own.
        for tile, rows in itertools.product(usable_tiles(x.dtype, layer.weight.dtype), (1, 65)):
            alone = layer.multiply(x[5 : 5 + rows].clone(), total[:rows].clone(), accumulate=False, tile=tile)
            assert torch.equal(alone, together[5 : 5 + rows]), tile


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations(backend, name, gated):
    x = torch.cat([torch.linspace(-12, 12, 27), torch.tensor([-1e4, 1e4])])[:, None].to(backend.device)
    (weight, exact), bias = stored_as("float32", normal(backend, 42, 1)), normal(backend, 42).cpu().numpy()
    inner = x.double().cpu().numpy() @ exact.T + bias
    expected = ACTIVATIONS[name](inner[:, :21]) * inner[:, 21:] if gated else ACTIVATIONS[name](inner)
    with np.errstate(over="ignore"):
        np.testing.assert_allclose(backend.linear([weight], bias, name, gated)(x).cpu(), expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("gated", [False, True])
def test_an_adapters_terms_are_added_before_the_activation(backend, gated):
    (weight, exact), x = stored_as("float32", normal(backend, 42, 9)), normal(backend, 19, 9, seed=1)
    layer, terms = backend.linear([weight], None, "silu", gated), normal(backend, 19, 42, seed=2)
    terms[0] = 0
    inner = x.double().cpu().numpy() @ exact.T + terms.cpu().numpy()
    expected = ACTIVATIONS["silu"](inner[:, :21]) * inner[:, 21:] if gated else ACTIVATIONS["silu"](inner)
    np.testing.assert_allclose(layer(x, terms).cpu(), expected, rtol=1e-5, atol=1e-5)
    assert torch.equal(layer(x, terms)[0], layer(x)[0])


@pytest.mark.parametrize("shape", ATTENTION_SHAPES if ON_GPU else ATTENTION_SHAPES[:2])
def test_attention(backend, shape):
    width, length = (shape.query_heads + 2 * shape.kv_heads) * shape.head_dim, 539 if ON_GPU else 40
    long, short = normal(backend, length, width), normal(backend, 5, width, seed=1)
    spare, *blocks = np.random.default_rng(0).permutation(35).tolist()
    attention, layout = backend.attention(shape, 1), CacheLayout((KVPages(shape.kv_heads, shape.head_dim),) * 2, 1)
    executor = backend.executor(None, lay_out(layout, Formats(4, 4, 1), slides=False), 35)

    def attend(qkv, *spans):
        return attention(qkv, executor.step(Batch([0] * len(qkv), [0] * len(qkv), list(spans)))).cpu()

    executor.cache.memory.fill_(0xFF)
    whole = attend(torch.cat([short, long]), Span(0, 5, [spare]), Span(0, length, blocks))
    expected = [plain_attention(shape, qkv.cpu().numpy()) for qkv in (short, long)]
    np.testing.assert_allclose(whole, np.vstack(expected), atol=1e-5)

    executor.cache.memory.fill_(0xFF)
    cuts = itertools.pairwise([*(cut for cut in (0, 1, 16, 17, 20, 131, 253, 511, 513) if cut < length), length])
    pieces = torch.cat([attend(long[start:end].clone(), Span(start, end - start, blocks)) for start, end in cuts])
    np.testing.assert_allclose(pieces, whole[5:], rtol=0, atol=0 if ON_GPU else 1e-6)


def test_the_kernels_compile(tmp_path):
    """In a process of its own, since Triton reads the switch for its interpreter once."""
    environment = {**os.environ, "TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, Path(__file__).with_name("compile_kernels.py")]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr

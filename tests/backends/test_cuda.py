"""The Triton kernels, and engines that run on them: on a GPU if there is one, else under Triton's interpreter."""

import asyncio
import functools
import itertools
import os
import random
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import assert_exact, essence, ids, run, with_blocks
from random_requests import assert_obeyed, random_options
from recent_models import save_recent
from reference import ACTIVATIONS, ATTENTION_SHAPES, Oracle, plain_attention
from tiny_models import save_family, save_gpt2

from oddsmith import LLM, AsyncLLM, SamplingParams
from oddsmith.backends.interface import Batch, Span
from oddsmith.backends.paging import CacheLayout, Formats, KVPages, lay_out
from oddsmith.backends.weights import FloatWeight
from oddsmith.engine import startup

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


@pytest.fixture
def on_triton(monkeypatch):
    """The options for an engine on these kernels."""
    if not ON_GPU:
        monkeypatch.setattr(startup, "create_backend", lambda config: CudaBackend("cpu", "float32", "float32"))
    return {"backend": "torch", "max_logprobs": -1}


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


@pytest.mark.parametrize(
    "save",
    [
        save_gpt2,
        lambda folder: save_family(folder, "gemma3_text", torch.float32, head_dim=12, sliding_window=7),
        lambda folder: save_family(
            folder, "qwen3_moe", torch.float16, num_experts=3, num_experts_per_tok=2, moe_intermediate_size=22
        ),
        *(
            functools.partial(save_recent, name=name, dtype=torch.float32)
            for name in ("gpt_oss", "gemma4", "ministral3")
        ),
    ],
    ids=["gpt2", "gemma3", "experts", "gpt_oss", "gemma4", "ministral3"],
)
def test_models(tmp_path, on_triton, save):
    llm = LLM(save(tmp_path), max_num_batched_tokens=9, **on_triton)
    assert_exact(llm, Oracle(tmp_path, attn_implementation="eager", experts_implementation="eager"), ids(14))


@needs_gpu
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("seed", range(3))
def test_random_options_in_a_crowd_equal_their_solo_runs(tiny, seed, dtype):
    rng, options = random.Random(seed), {"backend": "torch", "dtype": dtype}
    prompts = [ids(rng.randint(0, 50), rng.randrange(3)) + ids(rng.randint(1, 20), 10 + i) for i in range(24)]
    params = [random_options(rng) for _ in prompts]
    alone = LLM(
        tiny, max_logprobs=-1, enable_prefix_caching=False, enforce_eager=True, num_speculative_tokens=0, **options
    )
    expected = [alone.generate([prompt], own, use_tqdm=False)[0] for prompt, own in zip(prompts, params, strict=True)]
    for own, output in zip(params, expected, strict=True):
        assert_obeyed(own, output)

    llm, cramped = LLM(tiny, max_logprobs=-1, **options), with_blocks(alone, 10, max_num_batched_tokens=20, **options)
    for engine in (llm, llm, cramped):
        assert list(map(essence, engine.generate(prompts, params, use_tqdm=False))) == list(map(essence, expected))
    assert llm._engine.driver._core._runner._executor._graphs
    assert cramped.llm_engine.get_stats().num_preemptions


@needs_gpu
def test_a_stream_goes_on_after_a_crash(tiny):
    options = {"seed": 0, "max_tokens": 400, "ignore_eos": True, "logprobs": 1}
    engine = AsyncLLM(tiny, device="cuda", kv_cache_memory_bytes=1 << 26)

    async def last_output():
        async for output in engine.generate("The", SamplingParams(**options)):
            if not engine._engine.supervisor.restarts:
                engine._engine.supervisor._child.process.kill()
            last = output
        return last

    assert essence(asyncio.run(last_output())) == essence(run(LLM(tiny, device="cuda"), "The", **options))
    assert engine._engine.supervisor.restarts == 1
    engine.shutdown()


def test_the_kernels_compile(tmp_path):
    """In a process of its own, since Triton reads the switch for its interpreter once."""
    environment = {**os.environ, "TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, Path(__file__).with_name("compile_kernels.py")]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr

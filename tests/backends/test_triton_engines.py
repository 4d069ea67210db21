"""Engines on the Triton kernels: on a GPU if there is one, else under the interpreter, with short texts."""

import asyncio
import contextlib
import functools
import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import assert_exact, assert_repeats, essence, first, ids, run, with_blocks
from peft_adapters import EAGER, peft_oracle, save_adapter
from random_requests import assert_obeyed, random_options
from recent_models import EXPERTS, TEXT_MODELS, save_recent
from reference import Oracle
from tiny_gguf import Type, convert
from tiny_models import save_family, save_gpt2

from oddsmith import LLM, AsyncLLM, SamplingParams

pytest.importorskip("triton")
from interpreter import interpreted

from oddsmith.backends.torch.cuda.executor import CudaExecutor
from oddsmith.backends.torch.step import TorchStep

ON_GPU = torch.cuda.is_available()
needs_gpu = pytest.mark.skipif(not ON_GPU, reason="There is no GPU.")
TEXT = ids(300 if ON_GPU else 10)
WINDOW = {"sliding_window": 37 if ON_GPU else 7}
SMALL = {"num_attention_heads": 2, "num_key_value_heads": 1, "num_hidden_layers": 1}
FAMILIES = {
    "gpt2": save_gpt2,
    **{
        name: functools.partial(save_family, model_type=name, **options)
        for name, options in {
            "llama": {},
            "mistral": WINDOW,
            "qwen2": {},
            "qwen3": {"head_dim": 16},
            "qwen3_moe": EXPERTS | {"dtype": torch.float16, "norm_topk_prob": True},
            "gemma2": WINDOW | {"head_dim": 12, "attn_logit_softcapping": 3.0, "final_logit_softcapping": 5.0},
            "gemma3_text": WINDOW | {"head_dim": 12, "dtype": torch.float32},
            "phi3": WINDOW,
            "smollm3": {"no_rope_layer_interval": 2},
        }.items()
    },
    **{
        name: functools.partial(save_recent, name=name, **WINDOW if "sliding_window" in settings else {})
        for name, (_, settings) in TEXT_MODELS.items()
    },
}
# Between them, these have every op.
USUAL_FAMILIES = ("gpt2", "qwen3_moe", "qwen3_5", "gpt_oss", "gemma4", "ministral3")


@pytest.fixture(autouse=True)
def on_triton():
    with contextlib.nullcontext() if ON_GPU else interpreted():
        yield


def engine(folder, **options):
    return LLM(folder, backend="torch", max_logprobs=-1, **options)


@pytest.mark.parametrize("name", FAMILIES)
def test_family(tmp_path, name, request):
    if name not in USUAL_FAMILIES and not request.config.getoption("--every-family"):
        pytest.skip("It is left to --every-family.")
    folder = FAMILIES[name](tmp_path)
    assert_exact(engine(folder, max_num_batched_tokens=77 if ON_GPU else 6), Oracle(folder, **EAGER), TEXT)
    if ON_GPU:
        assert_repeats(folder, device="cuda")


def test_adapters_share_a_step_with_the_plain_model(tmp_path):
    folder = save_family(tmp_path, "llama", **SMALL, mlp_bias=True)
    everywhere = save_adapter(folder, tmp_path / "a")
    in_parts = save_adapter(folder, tmp_path / "b", seed=1, r=17, target_modules=["v_proj", "up_proj"])
    params = SamplingParams(max_tokens=0, prompt_logprobs=-1)
    outputs = engine(folder, enable_lora=True).generate(
        [TEXT] * 3, params, lora_request=[everywhere, None, in_parts], use_tqdm=False
    )
    one, plain, other = (output.prompt_logprobs.arrays.full[1:] for output in outputs)
    for logprobs, request in [(one, everywhere), (other, in_parts)]:
        np.testing.assert_allclose(logprobs, peft_oracle(folder, request).logprobs(TEXT)[:-1], rtol=0, atol=1e-3)
    (expected,) = engine(folder).generate([TEXT], params, use_tqdm=False)
    # The interpreter's products are NumPy's, whose order is its own.
    np.testing.assert_allclose(plain, expected.prompt_logprobs.arrays.full[1:], rtol=0, atol=0 if ON_GPU else 1e-5)


def test_an_update_of_the_weights(tmp_path):
    llm = engine(save_family(tmp_path / "old", "llama", **SMALL))
    run(llm, TEXT, max_tokens=1)
    new = save_family(tmp_path / "new", "llama", torch.float32, **SMALL, initializer_range=0.1)
    llm.update_weights(new)
    assert_exact(llm, Oracle(new), TEXT)


def test_quantised_weights_are_widened(tmp_path):
    types = {"attn_q": Type.Q4_0, "attn_k": Type.F16, "attn_v": Type.BF16, "ffn_up": Type.MXFP4}
    folder = save_family(tmp_path, "llama", torch.float32, **SMALL, hidden_size=64, intermediate_size=96)
    stored = convert(folder, lambda name: types.get(name.split(".")[-2], Type.Q8_0))
    assert_exact(engine(stored.write(tmp_path / "model.gguf")), Oracle(folder), TEXT)


def test_padded_steps_masks_and_embeddings(tmp_path, monkeypatch):
    """With no GPU, a replay is a second run on the inputs and the tables that a graph would hold."""

    def captured(executor, inputs):
        return SimpleNamespace(replay=functools.partial(executor.run, TorchStep(inputs, executor.cache, ())))

    def replay_afresh(executor, step, run=CudaExecutor.run):
        step._shared.clear()
        run(executor, step)

    folder, fields = save_family(tmp_path, "llama", **SMALL), {"max_tokens": 4, "seed": 0, "top_k": 3, "logprobs": 0}
    if not ON_GPU:
        monkeypatch.setattr(CudaExecutor, "_captured", captured)
        monkeypatch.setattr(CudaExecutor, "run", replay_afresh)
    with contextlib.nullcontext() if ON_GPU else interpreted(captures_graphs=True):
        llm = engine(folder, return_sampling_mask=True)
    sample, oracle = first(llm, ids(14), ignore_eos=True, **fields), Oracle(folder)
    assert llm._engine.driver._core._runner._executor._graphs

    logprobs = oracle.logprobs(ids(14) + sample.token_ids)[13:-1]
    np.testing.assert_allclose(sample.logprobs.arrays.chosen, logprobs[range(4), sample.token_ids], atol=1e-3)
    assert sample.sampling_mask.token_ids == np.sort(logprobs[:, :400].argsort()[:, -3:]).tolist()
    state = oracle.model.model(torch.tensor([ids(14)])).last_hidden_state[0, -1].detach()
    np.testing.assert_allclose(
        llm.embed([ids(14)], use_tqdm=False)[0].outputs.embedding, state / state.norm(), atol=1e-5
    )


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

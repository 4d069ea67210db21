"""One suite of features on every backend, and what only the torch backend has."""

import importlib.util
import json
import logging
import re

import numpy as np
import pytest
import torch
from helpers import assert_exact, first, ids, run, with_blocks
from recent_models import save_recent
from reference import Oracle, filtered, log_softmax
from tiny_models import PROSE, save_family

from oddsmith import LLM, ModelLoadError, SamplingParams

OPTIONS = [{"backend": "native"}, {"backend": "torch"}, {"model_impl": "transformers"}]


@pytest.fixture(scope="module", params=OPTIONS, ids=json.dumps)
def engine(request, tiny):
    return LLM(tiny, max_logprobs=-1, max_num_batched_tokens=50, **request.param)


def test_logprobs_and_greedy_text(engine, oracle):
    assert_exact(engine, oracle, ids(200))
    known = {"suppress_tokens": [400, 401, 402], "max_new_tokens": 20}
    assert [first(engine, ids(30), temperature=0, max_tokens=20, ignore_eos=True).token_ids] == oracle.generate(
        ids(30), **known
    )


def test_sampling(engine, oracle):
    settings = {"temperature": 0.7, "top_k": 9, "top_p": 0.9}
    output = run(engine, ids(20), n=4, seed=0, logprobs=0, logprobs_mode="processed_logprobs", **settings)
    assert len({tuple(sample.token_ids) for sample in output.outputs}) == 4
    for sample in output.outputs:
        rows = oracle.logits(ids(20) + sample.token_ids)[19:-1, :400]
        expected = [log_softmax(filtered(row, **settings))[t] for row, t in zip(rows, sample.token_ids, strict=True)]
        np.testing.assert_allclose(sample.logprobs.arrays.chosen, expected, atol=1e-3)


def test_grammars(engine):
    output = first(engine, "The", seed=0, max_tokens=50, structured_outputs={"regex": r"(cat|\d\d){3}"})
    assert re.fullmatch(r"(cat|\d\d){3}", output.text)


def test_beams(engine, oracle):
    beams = run(engine, ids(21), use_beam_search=True, n=4, max_tokens=14, ignore_eos=True).outputs
    options = {"num_beams": 4, "num_return_sequences": 4, "max_new_tokens": 14, "suppress_tokens": [400, 401, 402]}
    assert [beam.token_ids for beam in beams] == oracle.generate(ids(21), **options)


def test_a_crowd_under_preemption(engine, llm):
    args = engine._engine.config.args
    small = with_blocks(engine, 9, backend=args.backend, model_impl=args.model_impl)
    prompts, params = (
        [ids(5 + 7 * i, i % 3) for i in range(8)],
        SamplingParams(temperature=0, max_tokens=40, ignore_eos=True),
    )
    ours, native = ([o.outputs[0].token_ids for o in e.generate(prompts, params, use_tqdm=False)] for e in (small, llm))
    assert ours == native
    assert small.llm_engine.get_stats().num_preemptions


@pytest.mark.parametrize(("name", "options"), [("gpt_oss", {"sliding_window": 20}), ("qwen3_5", {})])
def test_windows_and_states_follow_forks_drafts_and_preemption(tmp_path, name, options):
    roomy = LLM(save_recent(tmp_path, name, **options), max_num_batched_tokens=16, num_threads=1)
    fields = {"seed": 0, "max_tokens": 20, "ignore_eos": True, "logprobs": 0}
    params = [
        SamplingParams(n=2, top_k=2, **fields),
        SamplingParams(n=3, use_beam_search=True, **fields),
        SamplingParams(allowed_token_ids=[5, 6], **fields),
    ]
    prompts = [ids(70) + ids(3 + i, i) for i in range(3)]
    on_torch = {"backend": "torch", "max_num_batched_tokens": 16, "num_threads": 1}
    footprint = (unlimited := LLM(tmp_path, **on_torch))._engine.config.footprint
    assert footprint.window_pages or footprint.state_pages
    small = with_blocks(unlimited, footprint.pages_for(95) + 3 * footprint.pages_for(1), **on_torch)
    ours, native = (
        [
            sample.logprobs.arrays.chosen
            for output in e.generate(prompts, params, use_tqdm=False)
            for sample in output.outputs
        ]
        for e in (small, roomy)
    )
    np.testing.assert_allclose(ours, native, atol=1e-3)
    assert small.llm_engine.get_stats().num_preemptions


@pytest.mark.parametrize("options", [{"dtype": torch.bfloat16}, {"dtype": "half"}, {"kv_cache_dtype": "float16"}])
def test_sixteen_bits(tiny, llm, options):
    lossy, exact = (
        e.perplexity(PROSE, use_tqdm=False)[0].logprob for e in (LLM(tiny, backend="torch", **options), llm)
    )
    assert exact != lossy == pytest.approx(exact, rel=0.01)


@pytest.mark.real
@pytest.mark.slow
def test_a_real_model_on_torch():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    llm = LLM(name, backend="torch", max_logprobs=-1)
    assert_exact(llm, Oracle(name), llm.get_tokenizer().encode(PROSE)[:500])


def test_auto_says_what_it_took(tiny, caplog):
    with caplog.at_level(logging.WARNING, "oddsmith"):
        on_gpu = LLM(tiny, device="auto")._engine.config.backend.name == "torch"
    assert on_gpu == (torch.cuda.is_available() or torch.backends.mps.is_available())
    assert ("GPU" if on_gpu else "CPU") in caplog.text


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("granitemoe", {"logits_scaling": 3.0, "attention_multiplier": 0.2, "num_local_experts": 3}),
        ("cohere2", {"sliding_window": 20, "logit_scale": 0.5}),
        ("starcoder2", {"sliding_window": 20}),
        ("opt", {"num_key_value_heads": None, "ffn_dim": 50, "word_embed_proj_dim": 24}),
    ],
)
def test_other_families_fall_back_to_transformers(tmp_path, caplog, family, options):
    folder = save_family(tmp_path, family, **options)
    oracle = Oracle(folder, experts_implementation="eager")
    assert_exact(LLM(folder, max_logprobs=-1, max_num_batched_tokens=33), oracle, ids(100))
    assert "runs through Transformers" in caplog.text


def test_without_the_extra_it_is_named(tmp_path, monkeypatch):
    folder = save_family(tmp_path, "starcoder2")
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(ModelLoadError, match=r"'starcoder2' has no native file.*\[torch\]"):
        LLM(folder)


REMOTE_CODE = """
import pathlib, transformers
pathlib.Path({mark!r}).touch()
class Config(transformers.LlamaConfig):
    model_type = "custom"
class Model(transformers.LlamaForCausalLM):
    config_class = Config
    def __init__(self, config):
        super().__init__(config)
        if config.mixes:
            self.model.norm.register_forward_hook(lambda module, inputs, x: x.cumsum(1))
"""


def test_a_models_own_code_runs_only_when_trusted(tmp_path, oracle, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    folder, mark = save_family(tmp_path / "model", "llama"), tmp_path / "ran"
    (folder / "own.py").write_text(REMOTE_CODE.format(mark=str(mark)))
    own = {
        "model_type": "custom",
        "mixes": False,
        "auto_map": {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"},
    }
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | own))
    with pytest.raises(ModelLoadError, match="set trust_remote_code"):
        LLM(folder)
    assert not mark.exists()
    assert_exact(LLM(folder, trust_remote_code=True, max_logprobs=-1), oracle, ids(30))
    with pytest.raises(ModelLoadError, match="differ from Transformers' own"):
        LLM(folder, trust_remote_code=True, hf_overrides={"mixes": True})


def test_transformers_is_never_given_pickled_weights(tmp_path):
    (save_family(tmp_path, "starcoder2") / "model.safetensors").rename(tmp_path / "pytorch_model.bin")
    with pytest.raises(ModelLoadError, match=r"needs safetensors weights.*only pytorch_model\.bin.*save_pretrained"):
        LLM(tmp_path)

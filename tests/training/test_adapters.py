"""LoRA adapters: exact against PEFT, and the same bits whoever shares the step."""

import json
import random
import shutil

import numpy as np
import pytest
import torch
from helpers import assert_exact, essence, ids, run, with_blocks
from peft_adapters import peft_oracle, save_adapter
from random_requests import random_options
from recent_gguf import convert_recent
from recent_models import TEXT_MODELS, save_recent
from reference import Oracle
from safetensors.torch import load_file, save_file
from tiny_gguf import Type, convert
from tiny_models import save_family, save_gpt2

from oddsmith import (
    LLM,
    BeamSearchParams,
    InvalidRequestError,
    LoRARequest,
    ModelLoadError,
    PoolingParams,
    SamplingParams,
)
from oddsmith.backends.native.kernels import supported_isas

SCORED = SamplingParams(max_tokens=4, seed=0, logprobs=2, prompt_logprobs=2)
OLDER = {
    "gpt2": save_gpt2,
    "phi3": lambda folder: save_family(folder, "phi3"),
    "tied llama": lambda folder: save_family(folder, "llama", tie_word_embeddings=True, mlp_bias=True),
}
ALSO_ON_TORCH = {"gpt2", "gemma4", "qwen3_5_moe"}
# Conversion to GGUF reorders these.
REORDERED = {"gpt_neox": ["query_key_value"], "qwen3_5": ["linear_attn"], "qwen3_5_moe": ["linear_attn"]}


@pytest.fixture(scope="module")
def adapters(tiny, tmp_path_factory):
    settings = [
        {},
        {"r": 17, "use_rslora": True, "target_modules": ["q_proj", "v_proj"]},
        {"r": 1, "target_modules": ["up_proj", "lm_head"], "layers_to_transform": None},
        {"rank_pattern": {"k_proj": 40, r"layers\.1\..*_proj": 2}, "alpha_pattern": {"down_proj": 1.5}},
    ]
    return [save_adapter(tiny, tmp_path_factory.mktemp("a"), seed, **own) for seed, own in enumerate(settings)]


@pytest.fixture(scope="module")
def adapted(tiny):
    return LLM(tiny, enable_lora=True, max_logprobs=-1)


def scored(llm, request):
    (output,) = llm.generate([ids(30)], SCORED, lora_request=request, use_tqdm=False)
    return output.prompt_logprobs, output.outputs[0].logprobs


def changed_copy(request, folder, tensors=lambda tensors: None, **config):
    shutil.copytree(request.lora_path, folder, dirs_exist_ok=True)
    file = folder / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | config))
    stored = {name: tensor.clone() for name, tensor in load_file(folder / "adapter_model.safetensors").items()}
    tensors(stored)
    save_file(stored, folder / "adapter_model.safetensors")
    return LoRARequest("copy", 1, folder)


def test_each_kind_of_adapter_is_exact(tiny, adapters, monkeypatch):
    for request in adapters:
        oracle, bits = peft_oracle(tiny, request), []
        assert_exact(LLM(tiny, lora=request.lora_path, max_logprobs=-1, backend="torch"), oracle, ids(40))
        for isa in supported_isas():
            monkeypatch.setenv("ODDSMITH_ISA", isa)
            assert_exact(llm := LLM(tiny, lora=request.lora_path, max_logprobs=-1), oracle, ids(40))
            bits.append(scored(llm, None))
        assert all(each == bits[0] for each in bits)


@pytest.mark.parametrize("name", [*TEXT_MODELS, *OLDER])
def test_every_family_is_exact(tmp_path, name):
    unstored = {"routed_scaling_factor": 1.0} if name == "lfm2_moe" else {}
    folder = OLDER[name](tmp_path) if name in OLDER else save_recent(tmp_path, name, wrapped=False, **unstored)
    request = save_adapter(folder, tmp_path / "all")
    oracle = peft_oracle(folder, request)
    for backend in ("native", "torch") if name in ALSO_ON_TORCH else ("native",):
        assert_exact(LLM(folder, lora=request.lora_path, max_logprobs=-1, backend=backend), oracle, ids(50))

    file = (convert if name in OLDER else convert_recent)(folder).write(tmp_path / "m.gguf")
    if name in REORDERED:
        with pytest.raises(ModelLoadError, match=f"{REORDERED[name][0]}.*reordered"):
            LLM(file, lora=request.lora_path)
        request = save_adapter(folder, tmp_path / "some", leaving_out=REORDERED[name])
        oracle = peft_oracle(folder, request)
    assert_exact(LLM(file, lora=request.lora_path, max_logprobs=-1), oracle, ids(50))


def test_an_adapter_of_a_multimodal_model(tmp_path):
    folder = save_recent(tmp_path, "qwen3_5")
    request = save_adapter(folder, tmp_path / "a")
    assert any("visual" in name for name in load_file(tmp_path / "a/adapter_model.safetensors"))
    assert_exact(LLM(folder, lora=request.lora_path, max_logprobs=-1), peft_oracle(folder, request), ids(50))


def test_an_adapter_that_keeps_its_tables_tied(tmp_path):
    folder = OLDER["tied llama"](tmp_path)
    request = save_adapter(folder, tmp_path / "a", target_modules=["embed_tokens"], ensure_weight_tying=True)
    assert_exact(LLM(folder, lora=request.lora_path, max_logprobs=-1), peft_oracle(folder, request), ids(50))


@pytest.mark.parametrize("options", [{}, {"quantization": "int8"}])
def test_a_crowd_has_the_bits_of_each_alone(tiny, adapters, options):
    rng = random.Random(0)
    params = [SCORED] * 5 + [random_options(rng) for _ in range(15)]
    prompts, requests = [ids(rng.randint(20, 60)) for _ in params], [None, *adapters] * 4
    alone = LLM(tiny, enable_lora=True, enable_prefix_caching=False, num_threads=1, max_logprobs=-1, **options)
    expected = [
        essence(alone.generate([prompt], own, lora_request=request, use_tqdm=False)[0])
        for prompt, own, request in zip(prompts, params, requests, strict=True)
    ]
    assert expected[0] == essence(LLM(tiny, **options).generate([prompts[0]], SCORED, use_tqdm=False)[0])
    roomy = LLM(tiny, enable_lora=True, max_logprobs=-1, **options)
    for llm in (roomy, roomy, with_blocks(roomy, 14, enable_lora=True, max_num_batched_tokens=13, **options)):
        outputs = llm.generate(prompts, params, lora_request=requests, use_tqdm=False)
        assert list(map(essence, outputs)) == expected
        assert [output.lora_request for output in outputs] == requests


def test_on_a_quantised_file(tmp_path):
    import gguf

    folder = save_family(tmp_path, "qwen3", hidden_size=64, intermediate_size=96, head_dim=16, dtype=torch.float32)
    request, weights = save_adapter(folder, tmp_path / "a"), load_file(folder / "model.safetensors")
    for weight in (weight for weight in weights.values() if weight.ndim == 2):
        weight.copy_(torch.tensor(gguf.dequantize(gguf.quantize(weight.numpy(), Type.Q4_0), Type.Q4_0)))
    file = convert(folder, lambda name: Type.Q4_0).write(tmp_path / "m.gguf")
    llm = LLM(file, lora=request.lora_path, max_logprobs=-1)

    save_file({name: weight.clone() for name, weight in weights.items()}, folder / "model.safetensors")
    assert_exact(llm, peft_oracle(folder, save_adapter(folder, tmp_path / "b")), ids(50))


def test_every_method_takes_one(tiny, adapted, adapters):
    request, fixed = adapters[0], LLM(tiny, lora=adapters[0].lora_path)
    calls = [
        lambda llm, **own: llm.chat([{"role": "user", "content": "Hi"}], SCORED, **own)[0].prompt_logprobs,
        lambda llm, **own: llm.beam_search("The", BeamSearchParams(2, 3), **own)[0].sequences[0].cum_logprob,
        lambda llm, **own: llm.loglikelihood([("The", " cat")], **own)[0].logprob,
        lambda llm, **own: llm.perplexity("The cat", **own)[0].perplexity,
        lambda llm, **own: llm.classify("The", [" cat", " dog"], **own)[0].logprobs,
        lambda llm, **own: llm.surprisal([["The c", "at"]], separator="", **own),
    ]
    for call in calls:
        assert call(adapted, lora_request=request) == call(adapted, lora_request=[request]) == call(fixed)
        assert call(adapted) != call(fixed)
    assert fixed.fingerprint.startswith(f"{adapted.fingerprint}-lora")


def test_hidden_states_are_pefts(tiny, adapted, adapters):
    prompts, requests = [ids(30)] * 3, [adapters[0], None, adapters[1]]
    params = PoolingParams(return_hidden_states=True)
    outputs = adapted.embed(prompts, pooling_params=params, lora_request=requests, use_tqdm=False)
    for request, output in zip(requests, outputs, strict=True):
        model = (peft_oracle(tiny, request) if request else Oracle(tiny)).model
        states = model(torch.tensor(prompts[:1]), output_hidden_states=True).hidden_states[-1][0]
        np.testing.assert_allclose(output.outputs.hidden_states, states, atol=2e-4)


def test_an_adapter_is_known_by_its_contents(adapted, adapters, tmp_path):
    first, second = (scored(adapted, request) for request in adapters[:2])
    assert scored(adapted, changed_copy(adapters[0], tmp_path)) == first
    assert scored(adapted, changed_copy(adapters[1], tmp_path)) == second
    (output,) = adapted.generate([ids(30)], lora_request=LoRARequest("other", 9, tmp_path), use_tqdm=False)
    assert output.num_cached_tokens >= 29

    torch.save(load_file(tmp_path / "adapter_model.safetensors"), tmp_path / "adapter_model.bin")
    (tmp_path / "adapter_model.safetensors").unlink()
    assert scored(adapted, LoRARequest("copy", 1, tmp_path)) == second


def test_it_outlives_a_weight_update(tiny, adapters):
    llm = LLM(tiny, enable_lora=True)
    before = scored(llm, adapters[0])
    llm.update_weights(tiny)
    assert scored(llm, adapters[0]) == before


@pytest.mark.parametrize(
    "config",
    [
        {"peft_type": "IA3"},
        {"use_dora": True},
        {"bias": "all"},
        {"lora_bias": True},
        {"modules_to_save": ["lm_head"]},
        {"init_lora_weights": "pissa"},
        {"target_parameters": ["mlp.experts.down_proj"]},
        {"trainable_token_indices": [3]},
        {"alora_invocation_tokens": [3]},
        {"a_later_variant": {"k": 1}},
        {"lora_alpha": "16"},
        {"lora_alpha": float("nan")},
        {"rank_pattern": {"(": 2}},
        {"use_rslora": "no"},
    ],
    ids=str,
)
def test_variants_are_refused_by_name(adapted, adapters, tmp_path, config):
    with pytest.raises(ModelLoadError, match=f"has {next(iter(config))} = "):
        scored(adapted, changed_copy(adapters[1], tmp_path, **config))


QUERY = "base_model.model.model.layers.0.self_attn.q_proj.lora_"
TABLE = "base_model.model.model.embed_tokens.base_layer.weight"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tensors: tensors.pop(f"{QUERY}B.weight"), "needs an A and a B"),
        (lambda tensors: tensors[f"{QUERY}B.weight"].fill_(np.nan), "NaN"),
        (lambda tensors: tensors.update({f"{QUERY}B.weight": torch.ones(7, 5)}), r"shape \[7, 60\]"),
        (lambda tensors: tensors.update({f"{QUERY}A.weight": torch.ones(4, 60)}), "rank 5"),
        (lambda tensors: tensors.update({"base_model.model.score.weight": torch.ones(2, 60)}), "no LoRA factor"),
        (lambda tensors: tensors[TABLE][77].mul_(1.1), "differs from the model's own, first at token 77"),
        (lambda tensors: tensors.update({k.replace(".1.", ".9."): v.clone() for k, v in tensors.items()}), "layers.9"),
        (dict.clear, "changes no module"),
    ],
)
def test_tensors_that_do_not_fit(adapted, adapters, tmp_path, change, message):
    with pytest.raises(ModelLoadError, match=message):
        scored(adapted, changed_copy(adapters[0], tmp_path, change))
    assert not run(adapted, "The").error


def test_other_mistakes(tiny, llm, adapted, adapters):
    for action, kind, message in [
        (lambda: scored(llm, adapters[0]), InvalidRequestError, "enable_lora"),
        (lambda: scored(adapted, adapters[:2]), InvalidRequestError, "one entry for each"),
        (lambda: scored(adapted, "sql"), InvalidRequestError, "No adapter is named 'sql'"),
        (lambda: scored(adapted, 1), InvalidRequestError, "a LoRARequest"),
        (lambda: scored(adapted, LoRARequest("a", 1, tiny)), ModelLoadError, "is not an adapter"),
        (lambda: scored(adapted, LoRARequest("a", 1, "./absent")), ModelLoadError, "is not a folder"),
        (lambda: LoRARequest("a", 0, tiny), InvalidRequestError, "lora_int_id"),
        (lambda: LLM(tiny, lora_modules=["path"]), InvalidRequestError, "NAME=PATH"),
        (lambda: LLM(tiny, lora_modules=["a=b", "a=c"]), InvalidRequestError, "names that differ"),
        (lambda: LLM(tiny, enable_lora=True, model_impl="transformers"), ModelLoadError, "cannot take adapters"),
    ]:
        with pytest.raises(kind, match=message):
            action()

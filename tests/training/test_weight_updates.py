"""An updated engine against a fresh one, which loads what Transformers saved of the same weights."""

import gc
import json
import mmap
import shutil
import weakref

import numpy as np
import pytest
import torch
import transformers
from helpers import essence, ids, run
from quantizers import Gptq, quantize_folder
from recent_models import EXPERTS, TEXT_MODELS, save_recent
from safetensors.torch import load_file, save_file
from tiny_models import model_class, save_family, save_gpt2, save_tokenizer

from oddsmith import LLM, InvalidRequestError, ModelLoadError, SamplingParams
from oddsmith.models.decoder import Decoder

QUERY, NORM = "model.layers.0.self_attn.q_proj.weight", "model.norm.weight"


def bits(llm):
    return essence(run(llm, ids(40), seed=0, max_tokens=4, logprobs=2, prompt_logprobs=2))


def trained(folder, only=""):
    """The model in float32, after a change to each parameter that has `only` in its name."""
    config = transformers.AutoConfig.from_pretrained(folder)
    model = model_class(config).from_pretrained(folder, dtype=torch.float32)
    generator = torch.Generator().manual_seed(1)
    for name, parameter in model.named_parameters():
        if only in name:
            parameter.data += 0.02 * torch.randn(parameter.shape, generator=generator)
    return model


def saved(model, folder, **options):
    model.save_pretrained(folder, **options)
    save_tokenizer(folder)
    return folder


@pytest.fixture(scope="module")
def student(tiny):
    return trained(tiny)


@pytest.fixture(scope="module")
def checkpoint(student, tmp_path_factory):
    return saved(student, tmp_path_factory.mktemp("student"), max_shard_size="100KB")


LAYOUTS = {
    "tied": lambda folder: save_family(folder, "llama", tie_word_embeddings=True),
    "gpt2": save_gpt2,
    "phi3": lambda folder: save_family(folder, "phi3"),
    "qwen3_moe": lambda folder: save_family(folder, "qwen3_moe", **EXPERTS),
    **{name: lambda folder, name=name: save_recent(folder, name) for name in TEXT_MODELS},
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_takes_parameters_and_folders(tmp_path, layout):
    base = LAYOUTS[layout](tmp_path / "base")
    model = trained(base)
    folder = saved(model, tmp_path / "new")
    for backend, source in [("native", model.named_parameters()), ("torch", folder)]:
        llm = LLM(base, backend=backend, num_threads=1)
        before = bits(llm)
        llm.update_weights(source)
        assert before != bits(llm) == bits(LLM(folder, backend=backend, num_threads=1))


def test_experts_that_are_stored_stacked_and_given_apart(tmp_path):
    apart = save_family(tmp_path / "base", "qwen3_moe", **EXPERTS)
    model = trained(apart)
    llm = LLM(saved(model, tmp_path / "stacked", save_original_format=False))
    llm.update_weights(apart)
    assert bits(llm) == bits(LLM(apart))
    stack = "model.layers.0.mlp.experts.gate_up_proj"
    with pytest.raises(InvalidRequestError, match="has 4 experts, and the model has 5"):
        llm.update_weights({stack: model.get_parameter(stack)[:4]})
    with pytest.raises(InvalidRequestError, match="needs its other half"):
        llm.update_weights({"model.layers.0.mlp.experts.0.up_proj.weight": torch.zeros(22, 60)})


@pytest.mark.parametrize(
    "options",
    [{}, {"quantization": "int8"}, {"backend": "torch", "dtype": "bfloat16"}, {"model_impl": "transformers"}],
    ids=json.dumps,
)
def test_some_tensors_and_then_the_rest(tiny, student, checkpoint, tmp_path, options):
    """Queries and gates share their matrices with tensors that are left out, and that have another type."""
    tensors = {name: tensor.detach() for name, tensor in student.named_parameters()}
    some = {name: tensors.pop(name) for name in list(tensors) if "q_proj" in name or "gate_proj" in name}
    mixed = shutil.copytree(tiny, tmp_path / "mixed")
    save_file(load_file(tiny / "model.safetensors") | some, mixed / "model.safetensors", {"format": "pt"})

    llm = LLM(tiny, **options)
    assert llm.update_weights(some) == 1
    assert bits(llm) == bits(LLM(mixed, **options))
    assert llm.update_weights((name, tensor.numpy()) for name, tensor in tensors.items()) == 2
    assert bits(llm) == bits(LLM(checkpoint, **options))
    llm.update_weights(str(tiny))
    assert bits(llm) == bits(LLM(tiny, **options))


def test_the_engine_keeps_its_own_copy(tiny, student, checkpoint, tmp_path):
    def in_one_buffer():
        buffer = torch.empty(1 << 16)
        for name, tensor in student.named_parameters():
            yield name, buffer[: tensor.numel()].view(tensor.shape).copy_(tensor.detach())

    llm = LLM(shutil.copytree(tiny, tmp_path / "base"))
    shutil.rmtree(tmp_path / "base")
    with pytest.raises(InvalidRequestError, match=r"leaves out embed_tokens\.weight, .* has changed or gone"):
        llm.update_weights({NORM: np.ones(60, np.float32)})
    llm.update_weights(in_one_buffer())
    llm.update_weights({QUERY: student.get_parameter(QUERY).T.contiguous().T})
    assert bits(llm) == bits(LLM(checkpoint))


def test_tied_tables(tmp_path):
    base = save_family(tmp_path / "base", "llama", tie_word_embeddings=True)
    model = trained(base, "embed_tokens")
    expected = bits(LLM(saved(model, tmp_path / "new")))
    for source in [model.state_dict(), {"lm_head.weight": model.lm_head.weight}]:
        llm = LLM(base)
        llm.update_weights(source)
        assert bits(llm) == expected
    differing = model.state_dict() | {"lm_head.weight": model.lm_head.weight * 2}
    save_file(differing, tmp_path / "new/model.safetensors")
    llm.update_weights(differing)
    assert expected != bits(llm) == bits(LLM(tmp_path / "new"))
    with pytest.raises(ModelLoadError, match="are tied"):
        LLM(base, model_impl="transformers").update_weights(differing)


@pytest.mark.parametrize(
    ("last", "message"),
    [
        (("model.layers.0.self_attn.q_prj.weight", np.ones(1, np.float32)), "Did you mean layers.0.self_attn.q_proj"),
        (("base_model.model.lm_head.lora_A.weight", np.ones(1, np.float32)), "Merge a PEFT adapter"),
        ((QUERY, np.ones((60, 61), np.float32)), r"q_proj.weight has shape \[60, 61\], and the model's has \[60, 60\]"),
        ((QUERY, np.ones((60, 60))), "q_proj.weight is float64"),
        ((QUERY, np.ones((60, 60), ">f4")), "q_proj.weight is >f4"),
        ((QUERY, torch.ones(60, 60, dtype=torch.int8)), "q_proj.weight is torch.int8"),
        ((QUERY, torch.ones(60, 60, device="meta")), "meta, sparse or sharded"),
        ((QUERY, [[1.0]]), "a NumPy array or a PyTorch tensor"),
        ((NORM, np.ones(60, np.float32)), "given twice"),
        (torch.ones(2, 2), r"a \(name, tensor\) pair"),
    ],
)
def test_a_fault_in_the_last_tensor_changes_nothing(llm, last, message):
    before = bits(llm), llm.fingerprint, 0
    with pytest.raises(InvalidRequestError, match=message):
        llm.update_weights([(NORM, np.zeros(60, np.float32)), last])
    assert (bits(llm), llm.fingerprint, llm.weight_version) == before


def test_sources_that_are_refused(llm, tiny, student, checkpoint, tmp_path):
    other = shutil.copytree(checkpoint, tmp_path / "other")
    config = json.loads((other / "config.json").read_text())
    config["rope_parameters"]["rope_theta"] = 77.0
    (other / "config.json").write_text(json.dumps(config))
    for source, message in [
        ({}, "no tensor that this model uses"),
        (student, "named_parameters"),
        (tmp_path / "absent", "must be a folder"),
        (tmp_path, "model.safetensors is missing"),
        (other, "describes another model"),
    ]:
        with pytest.raises((InvalidRequestError, ModelLoadError), match=message):
            llm.update_weights(source)
    with pytest.raises(InvalidRequestError, match="describes another model"):
        LLM(tiny, model_impl="transformers").update_weights(other)
    llm.llm_engine.add_request("open", ids(3), SamplingParams())
    with pytest.raises(InvalidRequestError, match="unfinished"):
        llm.update_weights(checkpoint)
    llm.llm_engine.abort_request("open")
    assert llm.weight_version == 0


def test_a_quantised_checkpoint_takes_only_what_it_stores_as_floats(tmp_path):
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4}
    original, gptq = save_family(tmp_path / "original", "llama", **sizes), Gptq()
    folder, _ = quantize_folder(original, tmp_path, gptq.config, lambda name: gptq if "_proj" in name else None)
    llm, norm = LLM(folder), {NORM: torch.full((64,), 0.5)}
    with pytest.raises(InvalidRequestError, match=r"q_proj\.weight is quantised"):
        llm.update_weights({QUERY: torch.ones(64, 64)})
    with pytest.raises(InvalidRequestError, match="takes only floats"):
        llm.update_weights(folder)
    llm.update_weights(norm)
    save_file(load_file(folder / "model.safetensors") | norm, folder / "model.safetensors")
    assert bits(llm) == bits(LLM(folder))


def test_ctrl_c_during_the_load_leaves_the_old_weights(tiny, checkpoint, monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    llm = LLM(tiny)
    before = bits(llm), llm.fingerprint
    monkeypatch.setattr(Decoder, "__init__", interrupt)
    with pytest.raises(KeyboardInterrupt):
        llm.update_weights(checkpoint)
    assert (bits(llm), llm.fingerprint) == before


def test_versions_the_cache_and_the_fingerprint(tiny, student, checkpoint):
    llm, twin = LLM(tiny), LLM(tiny)
    first = llm.fingerprint
    assert [run(llm, ids(40)).num_cached_tokens for _ in range(2)] == [0, 40]
    assert run(llm, ids(3)).weight_version == 0
    llm.update_weights(checkpoint)
    output = run(llm, ids(40))
    assert (output.num_cached_tokens, output.weight_version, llm.weight_version) == (0, 1, 1)

    twin.update_weights(student.named_parameters())
    assert llm.fingerprint == twin.fingerprint == f"{llm.fingerprint[: len(first)]}-v1"
    assert not llm.fingerprint.startswith(first)
    llm.update_weights({NORM: torch.ones(60)})
    twin.update_weights({NORM: torch.zeros(60)})
    assert llm.fingerprint != twin.fingerprint


def test_old_weights_are_freed_without_a_collection(tiny, checkpoint):
    llm = LLM(tiny)
    llm.update_weights(checkpoint)
    bits(llm)
    model = llm._engine._model
    old = [weakref.ref(part) for part in (model._loaded.network, model._loaded.backend, model.weights)]
    gc.disable()
    try:
        llm.update_weights(checkpoint)
        assert [reference() for reference in old] == [None] * 3
    finally:
        gc.enable()


@pytest.mark.skipif(not hasattr(mmap, "MADV_FREE"), reason="Spare memory is kept only if the system may take it back.")
def test_memory_is_used_again_only_once_nothing_reads_it(tiny, student, checkpoint):
    def mapping():
        return llm._engine._model.weights.replaced["norm.weight"].data.base.base.obj

    llm, mappings = LLM(tiny), []
    for source in (tiny, tiny, checkpoint):
        llm.update_weights(source)
        mappings.append(mapping())
    assert mappings[0] is mappings[2] is not mappings[1]
    for _ in range(3):  # Every other tensor stays in the third update's memory.
        llm.update_weights({QUERY: student.get_parameter(QUERY)})
    assert bits(llm) == bits(LLM(checkpoint))

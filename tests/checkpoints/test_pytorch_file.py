"""State dicts written by `torch.save`."""

import os
import shutil
import struct
import subprocess
import sys
import zipfile

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers
from helpers import essence, ids, run
from tiny_models import add_pytorch_weights, save_gpt2

from oddsmith import LLM, ModelLoadError
from oddsmith.checkpoints import safetensors_file
from oddsmith.checkpoints.finding import find_model
from oddsmith.checkpoints.pytorch_file import tensors_in

CONVERT = ".*save_pretrained"
DOWNLOAD = ".*download it again"


class Call:
    """Unpickles as the result of a call."""

    def __init__(self, function, *arguments):
        self.reduced = function, arguments

    def __reduce__(self):
        return self.reduced


@pytest.fixture
def file(tmp_path):
    torch.save({"weight": torch.arange(600.0).reshape(20, 30)}, tmp_path / "pytorch_model.bin")
    return tmp_path / "pytorch_model.bin"


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "model")


def result(llm):
    return essence(run(llm, ids(30), max_tokens=8, seed=0, logprobs=5, prompt_logprobs=5))


def assert_read(file, state):
    stored = tensors_in(file)
    assert [tensor.name for tensor in stored] == list(state)
    for tensor in stored:
        np.testing.assert_array_equal(tensor.array(), state[tensor.name].detach().numpy(), strict=True)


def assert_refused(file, message):
    with pytest.raises(ModelLoadError, match=message) as caught:
        tensors_in(file)
    assert str(file) in str(caught.value)
    assert "\n" not in str(caught.value)


def rezip(file, changes, compression=zipfile.ZIP_STORED):
    """A change to None removes the entry."""
    with zipfile.ZipFile(file) as archive:
        entries = {name.partition("/")[2]: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(file, "w", compression) as archive:
        for name, content in (entries | changes).items():
            if content is not None:
                archive.writestr(f"archive/{name}", content)


@pytest.mark.parametrize("shape", [(), (5,), (2, 3, 4), (0, 3)])
def test_every_type_is_listed_as_in_safetensors(file, shape):
    floats = [torch.bfloat16, torch.float16, torch.float32, torch.float64]
    others = [torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]
    state = {str(dtype): (torch.rand(shape) * 100).to(dtype) for dtype in floats + others}
    torch.save(state, file)
    safetensors.torch.save_file(state, twin := file.with_suffix(".safetensors"))

    def described(tensor):
        content = tensor.file.read_bytes()[tensor.offset :][: state[tensor.name].nbytes]
        return tensor.name, tensor.dtype, tensor.shape, content

    assert sorted(map(described, tensors_in(file))) == sorted(map(described, safetensors_file.tensors_in(twin)))


@pytest.mark.parametrize("protocol", [2, 5])
def test_tensors_that_share_a_storage(file, protocol):
    whole = torch.randn(6, 4)
    state = {
        "whole": whole,
        "tied": whole,
        "parameter": torch.nn.Parameter(whole),
        "rows": whole[2:5],
        "last": whole[5, 3],
        "row as a column": whole[1:2].T,
    }
    torch.save(state, file, pickle_protocol=protocol)
    assert_read(file, state)


@pytest.mark.parametrize("shards", [1, 3])
def test_logprobs_are_those_of_safetensors(llm, folder, shards):
    (add_pytorch_weights(folder, shards) / "model.safetensors").unlink()
    assert result(LLM(folder)) == result(llm)


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_a_models_own_state_dict_with_tied_weights_and_buffers(tmp_path, backend):
    expected = result(LLM(save_gpt2(tmp_path), backend=backend))
    state = transformers.AutoModelForCausalLM.from_pretrained(tmp_path).state_dict()
    state["transformer.h.0.attn.bias"] = torch.ones(1, 1, 8, 8, dtype=torch.bool).tril()
    state["transformer.h.0.attn.masked_bias"] = torch.tensor(-1e9)
    torch.save(state, tmp_path / "pytorch_model.bin")
    (tmp_path / "model.safetensors").unlink()
    assert result(LLM(tmp_path, backend=backend)) == expected


def test_torch_is_not_imported(folder):
    (add_pytorch_weights(folder) / "model.safetensors").unlink()
    script = "import sys, oddsmith; oddsmith.LLM(sys.argv[1], device='cpu'); assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", script, folder], check=True)


@pytest.mark.parametrize("shards", [1, 2])
def test_safetensors_are_preferred_and_keep_their_stamp(folder, shards):
    before = find_model(str(folder)).stamp()
    both = find_model(str(add_pytorch_weights(folder, shards)))
    assert both.weight_files() == [folder / "model.safetensors"]
    assert both.stamp() == before
    (folder / "model.safetensors").unlink()
    assert find_model(str(folder)).stamp() != before


def test_a_missing_shard_is_named(folder):
    (add_pytorch_weights(folder, 2) / "model.safetensors").unlink()
    (folder / "pytorch_model-00002-of-00002.bin").unlink()
    with pytest.raises(ModelLoadError, match=r"00002-of-00002\.bin is missing"):
        LLM(folder)


def test_another_callable_is_refused_and_not_called(file, tmp_path):
    torch.save({"weight": Call(os.makedirs, str(tmp_path / "ran"))}, file)
    assert_refused(file, "names 'os.makedirs'" + CONVERT)
    assert not (tmp_path / "ran").exists()
    torch.load(file, weights_only=False)
    assert (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (torch.nn.Linear(2, 2), "names 'torch.nn.modules.linear.Linear'"),
        (torch.ones(2), "does not hold a state dict"),
        ({"model": {"weight": torch.ones(2)}, "step": 7}, "'model', which is not a plain tensor"),
        ({0: torch.ones(2)}, "0, which is not a plain tensor with a name"),
        ({"negated": torch.ones(2)._neg_view()}, "'negated', which is not a plain tensor"),
        ({"sparse": torch.eye(2).to_sparse()}, "names 'torch._utils._rebuild_sparse_tensor'"),
        ({"transposed": torch.ones(2, 3).T}, "'transposed', which is not contiguous"),
        ({"columns": torch.ones(2, 3)[:, :2]}, "'columns', which is not contiguous"),
        ({"expanded": torch.ones(1).expand(4)}, "'expanded', which is not contiguous"),
    ],
)
def test_what_is_not_a_plain_state_dict(file, content, message):
    torch.save(content, file)
    assert_refused(file, message + CONVERT)


def test_the_old_format(file):
    torch.save({"weight": torch.ones(2)}, file, _use_new_zipfile_serialization=False)
    assert_refused(file, "before 1.6" + CONVERT)


def test_compressed_entries(file):
    rezip(file, {}, zipfile.ZIP_DEFLATED)
    assert_refused(file, "is compressed" + CONVERT)


def test_a_file_that_records_no_byte_order(file):
    state = torch.load(file)
    rezip(file, {"byteorder": None})
    assert_read(file, state)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"byteorder": b"big"}, "big-endian" + CONVERT),
        ({"data/0": bytes(2399)}, "'weight' lies outside its storage" + DOWNLOAD),
        ({"data/0": None}, "data/0" + DOWNLOAD),
        ({"data.pkl": None}, "data.pkl" + DOWNLOAD),
        ({"data.pkl": b"\x80\x02}"}, DOWNLOAD),
    ],
)
def test_changed_entries(file, changes, message):
    rezip(file, changes)
    assert_refused(file, message)


@pytest.mark.parametrize(
    ("offset", "size", "message"),
    [(1, 4, "outside"), (0, 5, "outside"), (-1, 4, "invalid"), (0, -4, "invalid"), (0.5, 2, "invalid")],
)
def test_views_outside_their_storage(file, offset, size, message):
    rebuild, (storage, _, _, *rest) = torch.ones(4).__reduce_ex__(2)
    torch.save({"weight": Call(rebuild, storage, offset, (size,), *rest)}, file)
    assert_refused(file, f"'weight' .*{message}{DOWNLOAD}")


def test_an_entry_that_runs_past_the_end(file):
    content, sizes = file.read_bytes(), struct.pack("<II", 2400, 2400)
    file.write_bytes(content.replace(sizes, struct.pack("<II", 9000, 9000)))
    assert_refused(file, "data/0" + DOWNLOAD)


@pytest.mark.parametrize("share", [0, 0.001, 0.5, 0.99])
def test_truncated_files(file, share):
    content = file.read_bytes()
    file.write_bytes(content[: int(len(content) * share)])
    assert_refused(file, "truncated or damaged" + DOWNLOAD)

"""The ids that each token was drawn from, against Transformers' own filters."""

import json

import numpy as np
import pytest
import torch
import transformers
from helpers import cli, first, ids, stream
from serving import serving
from tiny_models import TOKENS

from oddsmith import LLM, InvalidRequestError, SamplingParams, StructuredOutputsParams
from oddsmith.data import EngineProcessorConfig

FIELDS = {"seed": 3, "max_tokens": 12, "ignore_eos": True, "logprobs": 0}


@pytest.fixture(scope="module", params=["native", "torch"])
def masking(request, tiny):
    return LLM(tiny, return_sampling_mask=True, backend=request.param, max_result_bytes=1 << 20)


@pytest.mark.parametrize(
    ("fields", "warpers"),
    [
        ({"top_k": 7}, [transformers.TopKLogitsWarper(7)]),
        ({"top_p": 0.6, "top_k": 90}, [transformers.TopKLogitsWarper(90), transformers.TopPLogitsWarper(0.6)]),
        ({"min_p": 0.1}, [transformers.MinPLogitsWarper(0.1)]),
        ({}, []),
    ],
)
def test_a_trainer_that_renormalises_over_the_mask_gets_our_logprobs(masking, llm, oracle, fields, warpers):
    fields = FIELDS | fields | {"temperature": 0.8}
    sample = first(masking, ids(5), logprobs_mode="processed_logprobs", **fields)
    scores = torch.tensor(oracle.logprobs(ids(5) + sample.token_ids)[4:-1, :TOKENS]) / 0.8
    filtered = transformers.LogitsProcessorList(warpers)(None, scores)
    assert sample.sampling_mask.token_ids == [row.isfinite().nonzero()[:, 0].tolist() for row in filtered]
    expected = filtered.log_softmax(1)[range(12), sample.token_ids]
    np.testing.assert_allclose(sample.logprobs.arrays.chosen, expected, atol=1e-4)

    raw, unmasked = first(masking, ids(5), **fields), first(llm, ids(5), **fields)
    assert (raw.token_ids, raw.sampling_mask, unmasked.sampling_mask) == (
        unmasked.token_ids,
        sample.sampling_mask,
        None,
    )
    np.testing.assert_allclose(raw.logprobs.arrays.chosen, unmasked.logprobs.arrays.chosen, atol=1e-4)


def test_other_controls(masking):
    greedy = first(masking, ids(5), temperature=0, **FIELDS)
    assert greedy.sampling_mask.token_ids == [[token] for token in greedy.token_ids]
    forced = first(masking, ids(5), forced_token_ids=[9], allowed_token_ids=[30, 9, 20], **FIELDS)
    assert forced.sampling_mask.token_ids == [[9]] + [[9, 20, 30]] * 11
    digit = first(masking, ids(5), structured_outputs=StructuredOutputsParams(regex="[0-9]"))
    digits = sorted(masking.get_tokenizer().convert_tokens_to_ids(list("0123456789")))
    assert digit.sampling_mask.token_ids == [digits, [1]]
    assert first(masking, ids(5), use_beam_search=True, n=2).sampling_mask is None


def test_deltas_join_to_the_whole_mask(masking):
    fields = FIELDS | {"top_k": 2, "stop": "e e", "max_tokens": 40}
    deltas = [output.outputs[0] for output in stream(masking, [5, 6] * 9, **fields)]
    assert all(len(delta.sampling_mask.token_ids) == len(delta.token_ids) for delta in deltas)
    joined = [mask for delta in deltas for mask in delta.sampling_mask.token_ids]
    assert joined == first(masking, [5, 6] * 9, **fields).sampling_mask.token_ids


def test_over_http_and_on_the_command_line(tiny):
    fields = {"prompt": "The cat", "top_k": 3, "max_tokens": 4, "seed": 0}
    expected = first(LLM(tiny, return_sampling_mask=True), **fields).sampling_mask.token_ids
    with serving(tiny, "--return-sampling-mask") as server:
        assert server.post("/v1/completions", **fields)["choices"][0]["sampling_mask"] == expected
        chunks = server.post("/v1/completions", stream=True, **fields)
        assert [mask for chunk in chunks for mask in chunk["choices"][0]["sampling_mask"]] == expected
    command = ["generate", tiny, "The cat", "--top-k", 3, "--max-tokens", 4, "--seed", 0, "--return-sampling-mask"]
    assert json.loads(cli(*command, "--json"))["outputs"][0]["sampling_mask"] == expected
    assert "needs --json" in cli(*command, status=1)


def test_refusals(masking, tiny):
    with pytest.raises(InvalidRequestError, match="Set top_k"):
        masking.generate([ids(5)], SamplingParams(n=4, max_tokens=400))
    with pytest.raises(ValueError, match="no column for it"):
        EngineProcessorConfig(model_source=str(tiny), engine_kwargs={"return_sampling_mask": True})

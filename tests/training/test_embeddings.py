"""Embeddings and hidden states, against Transformers in float64, through every front door."""

import base64
import json

import numpy as np
import pytest
import torch
import transformers
from helpers import ids
from jobs import ERROR, run_job, write_jsonl
from recent_models import save_recent
from serving import HELLO

from oddsmith import LLM, GenerationError, InvalidRequestError, PoolingParams

TEXTS = ["The cat", "A much longer text, with é and 猫."]


def embed(llm, prompts, **fields):
    return [one.outputs for one in llm.embed(prompts, pooling_params=PoolingParams(**fields), use_tqdm=False)]


def unit(vector):
    return vector / np.linalg.norm(vector)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {}),
        ("llama", {"backend": "torch"}),
        ("llama", {"model_impl": "transformers"}),
        ("olmo3", {}),
        ("lfm2", {}),
    ],
    ids=str,
)
def test_against_transformers(tiny, tmp_path, family, options):
    folder = tiny if family == "llama" else save_recent(tmp_path, family)
    model = transformers.AutoModel.from_pretrained(folder, dtype=torch.float64)
    states = model(torch.tensor([ids(300)])).last_hidden_state[0].detach().numpy()
    llm = LLM(folder, max_num_batched_tokens=70, **options)
    (last,) = embed(llm, [ids(300)], return_hidden_states=True)
    np.testing.assert_allclose(last.hidden_states, states, atol=2e-4)
    np.testing.assert_allclose(last.embedding, unit(states[-1]), atol=1e-5)
    (mean,) = embed(llm, [ids(300)], pooling_type="mean", use_activation=False)
    np.testing.assert_allclose(mean.embedding, states.mean(0), atol=1e-5)
    (short,) = embed(llm, [ids(300)], pooling_type="MEAN", dimensions=8)
    np.testing.assert_allclose(short.embedding, unit(states.mean(0)[:8]), atol=1e-5)
    assert (short.hidden_size, short.hidden_states) == (8, None)


def test_bits_depend_on_neither_the_batch_nor_the_cache(llm, tiny):
    (alone,) = embed(llm, [ids(512)], pooling_type="mean")
    crowded = LLM(tiny, max_num_batched_tokens=13, runner="pooling", pooler_config={"seq_pooling_type": "MEAN"})
    outputs = crowded.embed([ids(40), ids(9, 1), ids(512), ids(512)], use_tqdm=False)
    assert [output.outputs.embedding for output in outputs[2:]] == [alone.embedding] * 2
    assert outputs[3].num_cached_tokens > 0
    own = crowded.embed(TEXTS, pooling_params=[PoolingParams(pooling_type="last"), PoolingParams()], use_tqdm=False)
    assert [one.outputs.embedding == other.embedding for one, other in zip(own, embed(llm, TEXTS), strict=True)] == [
        True,
        False,
    ]


def test_refusals(llm, tiny):
    for prompt, fields, message in [
        ("", {}, "empty"),
        (ids(513), {}, "maximum context length"),
        ("cat", {"dimensions": 61}, "from 1 to 60"),
        ("cat", {"pooling_type": "cls"}, "one of last, mean"),
    ]:
        with pytest.raises(InvalidRequestError, match=message):
            embed(llm, [prompt], **fields)
    assert embed(llm, [ids(513)], truncate_prompt_tokens=5)[0].embedding == embed(llm, [ids(513)[-5:]])[0].embedding
    with pytest.raises(InvalidRequestError, match="pooler_config must be one of"):
        LLM(tiny, pooler_config={"step_tag_id": 3})
    broken = LLM(tiny)
    broken.update_weights({"model.norm.weight": np.full(60, np.nan, np.float32)})
    with pytest.raises(GenerationError, match="NaN"):
        embed(broken, TEXTS)


def test_over_http(server, llm):
    expected = [one.embedding for one in embed(llm, TEXTS, dimensions=20)]
    for form in [{}, {"encoding_format": "float"}]:  # The client asks for base64 unless it is told otherwise.
        reply = server.openai.embeddings.create(model="m", input=TEXTS, dimensions=20, **form)
        assert [one.embedding for one in reply.data] == expected
    assert reply.usage.total_tokens == sum(len(llm.get_tokenizer().encode(text)) for text in TEXTS)

    fields = {"pooling_type": "mean", "return_hidden_states": True}
    (entry,), (mean,) = server.post("/v1/embeddings", input=ids(9), **fields)["data"], embed(llm, [ids(9)], **fields)
    assert (entry["embedding"], entry["hidden_states"]["shape"]) == (mean.embedding, [9, 60])
    assert base64.b64decode(entry["hidden_states"]["data"]) == mean.hidden_states.tobytes()
    for bad in [[], "", [[]], [10**6], ["cat"] * 1025, None]:
        assert server.post("/v1/embeddings", 400, input=bad)["error"]["param"] == "input"


@pytest.mark.parametrize("ending", [".parquet", ".jsonl", ".csv"])
def test_in_a_job(llm, tiny, tmp_path, ending):
    chat = llm.get_tokenizer().apply_chat_template(HELLO, add_generation_prompt=True, tokenize=False)
    rows = [
        {"text": TEXTS[0]},
        {"text": TEXTS[1], "pooling_params": {"pooling_type": "mean", "dimensions": 4}},
        {"messages": HELLO},
        {"text": "cat", "pooling_params": {"return_hidden_states": True}},
        {"text": "cat", "sampling_params": {"n": 2}},
    ]
    *good, states, sampled = run_job(
        tiny, write_jsonl(tmp_path / "in.jsonl", rows), "embed", target=tmp_path / f"o{ending}"
    )
    expected = embed(llm, TEXTS[:1]) + embed(llm, TEXTS[1:], pooling_type="mean", dimensions=4) + embed(llm, [chat])
    cells = [json.loads(row["embeddings"]) if ending == ".csv" else row["embeddings"] for row in good]
    assert cells == [one.embedding for one in expected]
    assert ("pooling_params must be" in states[ERROR], "left out" in sampled[ERROR]) == (True, True)

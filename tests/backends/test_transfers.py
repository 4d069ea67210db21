"""What crosses between the host and the torch backend's device. On a CPU, the same calls are counted."""

import copy
import random
from contextlib import contextmanager

import numpy as np
import pytest
import torch
from helpers import ids, run
from tiny_models import TOKENS, byte_level_tokenizer, save_family, save_tokenizer

from oddsmith import LLM, SamplingParams
from oddsmith.backends.interface import Span
from oddsmith.backends.torch import tables

SENDING = ("tensor", "as_tensor", "from_numpy")
FETCHING = ("numpy", "tolist", "item", "__bool__", "__int__", "__index__", "__float__")


@contextmanager
def counting():
    """Gives the size of each transfer, in either direction."""
    sizes = []

    def sending(send):
        def counted(data, *arguments, **options):
            tensor = send(data, *arguments, **options)
            if not torch.is_tensor(data):
                sizes.append(tensor.nbytes)
            return tensor

        return counted

    def fetching(fetch):
        return lambda tensor: sizes.append(tensor.nbytes) or fetch(tensor)

    with pytest.MonkeyPatch.context() as patch:
        for name in SENDING:
            patch.setattr(torch, name, sending(getattr(torch, name)))
        for name in FETCHING:
            patch.setattr(torch.Tensor, name, fetching(getattr(torch.Tensor, name)))
        yield sizes


@pytest.fixture(scope="module")
def engines(tmp_path_factory):
    """With vocabularies of 512 and 8,192 tokens."""

    def engine(size):
        folder, tokenizer = tmp_path_factory.mktemp("vocabulary"), copy.deepcopy(byte_level_tokenizer())
        tokenizer.add_tokens([f" #{number}" for number in range(size - 3 - TOKENS)])
        save_tokenizer(save_family(folder, "llama", vocab_size=size, num_hidden_layers=1), tokenizer)
        options = {"max_logprobs": -1, "return_sampling_mask": True, "num_speculative_tokens": 0, "num_threads": 1}
        return LLM(folder, backend="torch", **options)

    return engine(512), engine(8192)


def generating(**fields):
    fields = {"max_tokens": 3, "seed": 0, "ignore_eos": True, "top_k": 5} | fields
    return lambda llm: run(llm, ids(20), **fields)


def crossing(engines, work):
    """For each engine, the second time."""
    totals = []
    for llm in engines:
        work(llm)
        llm.reset_prefix_cache()
        with counting() as sizes:
            work(llm)
        totals.append(sum(sizes))
    print(f"bytes: {totals}")
    return totals


WORK = {
    "sampling": generating(n=2, temperature=50.0, top_p=0.99, min_p=0.01),
    "controls": generating(presence_penalty=1, min_tokens=3, logit_bias={5: 1}, allowed_token_ids=[*range(5, 300)]),
    "top logprobs": generating(temperature=0, logprobs=20, entropy=True),
    "prompt scores": generating(prompt_logprobs=5, prompt_logprob_temperature=0.5),
    "beams": generating(use_beam_search=True, n=3, top_k=0, max_tokens=2),
    "surprisal": lambda llm: llm.surprisal(["The cat sat on the mat."], use_tqdm=False),
    "embeddings": lambda llm: llm.embed([ids(20)], use_tqdm=False),
}


@pytest.mark.parametrize("name", WORK)
def test_it_does_not_grow_with_the_vocabulary(engines, name):
    small, large = crossing(engines, WORK[name])
    assert 0 < small == large


@pytest.mark.parametrize(
    ("fields", "bytes_a_token"),
    [({"logprobs": -1}, 4), ({"top_k": 0}, 4), ({"logits_processors": [lambda ids, logits: logits]}, 8)],
    ids=["all logprobs", "a mask of everything", "a processor"],
)
def test_what_needs_a_whole_row_is_counted(engines, fields, bytes_a_token):
    small, large = crossing(engines, generating(**fields))
    assert large - small == 3 * bytes_a_token * (8192 - 512)


def test_a_step_does_not_send_its_block_table(engines):
    def last_step(length):
        engine = engines[0].llm_engine
        engine.add_request(
            "only", ids(length, seed=length), SamplingParams(max_tokens=2, temperature=0, ignore_eos=True)
        )
        while engine.has_unfinished_requests():
            with counting() as sizes:
                engine.step()
        return sum(sizes)

    assert 0 < last_step(20) == last_step(500)


@pytest.mark.parametrize("window_pages", [0, 2])
def test_block_tables_follow_their_sequences_as_room_runs_out(monkeypatch, window_pages):
    monkeypatch.setattr(tables, "_LEAST_ENTRIES", 8)
    rng, kept = random.Random(0), tables.BlockTables(1 + window_pages, -1, torch.device("cpu"))
    sequences = [([], [], 0) for _ in range(6)]
    for _ in range(300):
        spans, expected = [], []
        for index in rng.sample(range(6), rng.randint(1, 4)):
            blocks, pages, start = sequences[index]
            if rng.random() < 0.05:
                blocks, pages, start = [], [], 0
            end = start + rng.choice([1, 1, 5, 70])
            pages[start // 16 :] = [
                rng.choices(range(999), k=1 + window_pages) for _ in range(start // 16 * 16, end, 16)
            ]
            blocks[:] = [own[0] for own in pages]
            windows = [own[1:] for own in pages[max(0, start // 16 - 2) :]] if window_pages else ()
            spans.append(Span(start, end - start, blocks, windows))
            expected.append((np.array(pages), len(windows)))
            sequences[index] = blocks, pages, rng.randint(start + 1, end)  # A draft may be turned down.
        for first, (pages, sliding) in zip(kept.update(spans), expected, strict=True):
            table = kept.entries[first : first + len(pages)].numpy()
            assert (table[:, 0] == pages[:, 0]).all()
            assert (table[-sliding:] == pages[-sliding:]).all()
    assert len(kept.entries) > 8
    assert (kept.entries[tables.PADDING_TABLE] == -1).all()

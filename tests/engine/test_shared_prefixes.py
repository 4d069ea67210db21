"""What texts share is computed once, also where a recurrent state or a sliding window has moved on."""

import pytest
from helpers import essence, ids, run
from recent_models import save_recent

from oddsmith import LLM, SamplingParams
from oddsmith.backends.native.executor import NativeExecutor

SCORE = SamplingParams(max_tokens=0, prompt_logprobs=0)


@pytest.fixture(scope="module", params=["qwen3_5", "lfm2", "gemma4_unified"])
def folder(request, tmp_path_factory):
    return save_recent(tmp_path_factory.mktemp("model"), request.param, max_position_embeddings=8192)


@pytest.fixture
def computed(monkeypatch):
    """Gives how many tokens have gone through the model since it was last asked."""
    counts, forward = [], NativeExecutor.forward
    monkeypatch.setattr(
        NativeExecutor, "forward", lambda self, batch: counts.append(len(batch.slots)) or forward(self, batch)
    )
    return lambda: sum(counts.pop() for _ in counts[:])


@pytest.mark.parametrize("seats", [1, 256])
def test_choices_share_their_context(folder, computed, seats):
    texts = [ids(1003) + ids(700 if seed == 1 else 20, seed) for seed in range(1, 5)]
    outputs = LLM(folder, max_num_seqs=seats).generate(texts, SCORE, use_tqdm=False)
    assert computed() == 1003 + 700 + 3 * 20
    alone = LLM(folder, enable_prefix_caching=False).generate(texts[-1:], SCORE, use_tqdm=False)
    assert essence(outputs[-1]) == essence(alone[0])


@pytest.mark.parametrize("caching", [True, False])
def test_samples_share_their_prompt(folder, computed, caching):
    llm = LLM(folder, max_num_seqs=2, enable_prefix_caching=caching, num_speculative_tokens=0)
    run(llm, ids(600), n=2, max_tokens=50, ignore_eos=True)
    assert computed() == 600 + 2 * 49


def test_a_chat_computes_each_turn_once(folder, computed):
    llm, prompt = LLM(folder, num_speculative_tokens=0), ids(900)
    reply = run(llm, prompt, max_tokens=70, ignore_eos=True).outputs[0].token_ids
    assert computed() == 900 + 69
    run(llm, prompt + reply + ids(30, 1), max_tokens=1)
    assert computed() == 1 + 30
    # A template may drop the tokens that opened a reply, and the reasoning in it.
    run(llm, prompt[:-3] + reply[50:] + ids(30, 1), max_tokens=1)
    assert computed() <= 8 + 20 + 30


def test_a_system_prompt_is_kept_once_it_has_been_seen_twice(folder, computed):
    llm, counts = LLM(folder), []
    for seed in range(1, 4):
        run(llm, ids(301) + ids(700, seed), max_tokens=1)
        counts.append(computed())
    assert (counts[0], counts[2]) == (1001, 700)


def test_a_window_lets_go_of_what_lies_behind_it(tmp_path):
    layers = {"num_hidden_layers": 12, "layer_types": (["sliding_attention"] * 5 + ["full_attention"]) * 2}
    heads = {"num_key_value_heads": 6, "num_global_key_value_heads": 6, "head_dim": 16, "max_position_embeddings": 8192}
    llm = LLM(save_recent(tmp_path, "gemma4_unified", **layers, **heads))
    run(llm, ids(8000), max_tokens=1)
    every_position = 8000 * 4 * (12 * 2 * 6 * 16 + 60)
    assert llm.llm_engine.get_stats().num_touched_blocks * llm._engine.config.paging.page_bytes < 0.3 * every_position

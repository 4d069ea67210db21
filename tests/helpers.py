import random
import subprocess
import sys

import numpy as np

from oddsmith import LLM, RequestOutputKind, SamplingParams


def ids(count, seed=0):
    rng = random.Random(seed)
    return [rng.randrange(2, 400) for _ in range(count)]


def run(llm, prompt, **params):
    return llm.generate([prompt], SamplingParams(**params), use_tqdm=False)[0]


def first(llm, prompt, **params):
    return run(llm, prompt, **params).outputs[0]


def essence(output):
    """All of a result that must repeat. Logprobs compare bit for bit."""
    return output.prompt_logprobs, output.outputs, output.error


def with_blocks(llm, blocks, **options):
    """The same model, with a cache of so many blocks."""
    config = llm._engine.config
    return LLM(config.args.model, kv_cache_memory_bytes=blocks * config.block_bytes, max_logprobs=-1, **options)


def stream(llm, prompt, kind=RequestOutputKind.DELTA, **params):
    engine = llm.llm_engine
    engine.add_request("stream", prompt, SamplingParams(output_kind=kind, **params))
    return drain(engine)


def drain(engine):
    outputs = []
    while engine.has_unfinished_requests():
        outputs += engine.step()
    return outputs


def forcing(tokens):
    """A logits processor that writes these tokens, then EOS."""

    def force(output_ids, logits):
        logits[[*tokens, 1][len(output_ids)]] = float("inf")
        return logits

    return force


def assert_joins_to(deltas, final):
    assert [delta.finished for delta in deltas] == [False] * (len(deltas) - 1) + [True]
    assert [delta.prompt_logprobs for delta in deltas] == [final.prompt_logprobs] + [None] * (len(deltas) - 1)
    assert {piece.index for delta in deltas for piece in delta.outputs} == set(range(len(final.outputs)))
    for whole in final.outputs:
        pieces = [piece for delta in deltas for piece in delta.outputs if piece.index == whole.index]
        assert "".join(piece.text for piece in pieces) == whole.text
        assert [token for piece in pieces for token in piece.token_ids] == whole.token_ids
        assert [position for piece in pieces for position in piece.logprobs] == list(whole.logprobs)
        assert [piece.finish_reason for piece in pieces] == [None] * (len(pieces) - 1) + [whole.finish_reason]
        assert pieces[-1].cumulative_logprob == whole.cumulative_logprob


COMMAND = [sys.executable, "-m", "oddsmith"]


def cli(*arguments, stdin=b"", status=0):
    result = subprocess.run([*COMMAND, *map(str, arguments)], input=stdin, capture_output=True, timeout=120)
    assert result.returncode == status, result.stderr
    return (result.stderr if status else result.stdout).decode()


def own_logprobs(oracle, tokens):
    """Of each token but the first."""
    return oracle.logprobs(tokens)[np.arange(len(tokens) - 1), tokens[1:]]


def assert_exact(llm, oracle, tokens):
    logprobs = run(llm, tokens, max_tokens=0, prompt_logprobs=-1).prompt_logprobs.arrays.full
    error = np.abs(logprobs[1:] - oracle.logprobs(tokens)[:-1]).max()
    print(f"largest error: {error:.2g}")
    assert error < 1e-3


def assert_repeats(folder, **options):
    """Alone and whole, against in a crowd and in scraps on one thread; and generated against re-scored."""
    fields = {"seed": 1, "logprobs": 3, "prompt_logprobs": 0, "max_tokens": 20, "ignore_eos": True}
    llm = LLM(folder, num_threads=3, enable_prefix_caching=False, **options)
    alone = run(llm, ids(270), **fields)
    crowded = LLM(folder, max_num_batched_tokens=13, num_threads=1, **options)
    crowd = crowded.generate([ids(9, 1), ids(270), ids(40, 2)], SamplingParams(**fields), use_tqdm=False)
    assert essence(crowd[1]) == essence(alone)
    rescored = run(llm, ids(270) + alone.outputs[0].token_ids, max_tokens=0, prompt_logprobs=3)
    assert rescored.prompt_logprobs[270:] == alone.outputs[0].logprobs

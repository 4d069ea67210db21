import gc
import http.server
import json
import threading
import tracemalloc

import httpx2
import numpy as np
import pytest
from helpers import cli
from reference import Oracle
from serving import strict_json
from tiny_models import PROSE, save_llama

from oddsmith import InvalidRequestError
from oddsmith.analysis import compare as run
from oddsmith.analysis import compare_tally

FIGURES = ("mean_kl", "max_kl", "max_logprob_diff", "max_logprob_diff_any_token")


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    return save_llama(tmp_path_factory.mktemp("other"), rope_theta=50.0)


def compare(a, b, text=PROSE[:600], start_token=False, **options):
    return run.compare((str(a), {}), (str(b), options), [text], None, 3, start_token)


def assert_as_transformers(a, b, text, start_token=False):
    oracles = Oracle(a), Oracle(b)
    added = [oracles[0].tokenizer.bos_token_id] if start_token else []
    tokens = [*added, *oracles[0].tokenizer.encode(text)]
    p, q = (oracle.logprobs(tokens)[:-1] for oracle in oracles)
    kl, own = (np.exp(p) * (p - q)).sum(1), (np.arange(len(p)), tokens[1:])
    result = compare(a, b, text, start_token)
    assert result["added_tokens"] == oracles[0].tokenizer.convert_ids_to_tokens(added)
    assert [result[name] for name in FIGURES] == pytest.approx(
        [kl.mean(), kl.max(), abs(p - q)[own].max(), abs(p - q).max()], rel=1e-4
    )
    assert [result["perplexity_a"], result["perplexity_b"]] == pytest.approx(
        [np.exp(-side[own].mean()) for side in (p, q)], rel=1e-4
    )
    assert result["top1_agreement"] == np.mean(p.argmax(1) == q.argmax(1))
    assert [entry["position"] for entry in result["worst"]] == list(np.argsort(-kl)[:3] + 1 - len(added))


@pytest.mark.parametrize("start_token", [False, True])
def test_two_models(tiny, other, start_token):
    assert_as_transformers(tiny, other, PROSE[:600], start_token)


def test_what_a_tokenizer_adds_is_kept_and_named(sentencepiece, tiny):
    assert compare(sentencepiece, sentencepiece, "The cat")["added_tokens"] == ["<s>"]
    assert compare(tiny, tiny, "a")["added_tokens"] == ["<s>"]  # Nothing else could be scored.


def test_a_part_of_a_character_is_shown_as_bytes(tiny, other):
    worst = run.compare((str(tiny), {}), (str(other), {}), ["世界."], None, 99)["worst"]
    rows = {one["position"]: (one["before"], one["token"], one["text"]) for one in worst}
    assert [rows[at] for at in (2, 3, 5, 6)] == [
        ("", "<96>", "世"),
        ("世", "<E7>", "界"),
        ("世", "<8C>", "界"),
        ("世界", ".", "."),
    ]


@pytest.mark.real
def test_two_real_models():
    assert_as_transformers(*(f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M")), PROSE[:700])


def test_a_model_against_itself_gives_exactly_zero(tiny):
    flags = ["--input", "-", "--json", "--max-kl", 0, "-b", "num_threads=1", "-b", "max-num-batched-tokens=7"]
    result = strict_json(cli("compare", tiny, tiny, *flags, stdin=PROSE.encode()))
    assert [result[name] for name in (*FIGURES, "top1_agreement", "worst")] == [0, 0, 0, 0, 1, []]
    assert result["tokens"] > 512


def test_max_kl(tiny, tmp_path):
    (source := tmp_path / "text.txt").write_text("<script>alert(1)</script>\x1b[2J")
    command = ["compare", tiny, tiny, "--input", source, "-b", "quantization=int8", "--worst", 99]
    assert "\x1b" not in cli(*command, "--max-kl", 1)
    assert "above --max-kl" in cli(*command, "--max-kl", 1e-9, status=3)


@pytest.mark.parametrize("style", ["vllm", "openai"])
def test_a_url_gives_bounds(server, tiny, other, style, monkeypatch):
    if style == "openai":  # The same server, less the field that only vLLM has.
        load = httpx2.Response.json
        monkeypatch.setattr(
            httpx2.Response,
            "json",
            lambda response: load(response, object_hook=lambda d: d | {"prompt_logprobs": None}),
        )
    exact, bounded = compare(other, tiny), compare(other, f"{server.url}/v1", top_k=30)
    assert bounded["lower_bounds"] == ["mean_kl", "max_kl", "max_logprob_diff_any_token"]
    assert all(0 < bounded[name] <= exact[name] + 1e-6 for name in bounded["lower_bounds"])
    assert all(bounded[name] == exact[name] for name in ("max_logprob_diff", "perplexity_a", "perplexity_b"))
    assert compare(server.url, tiny)["mean_kl"] == 0
    with pytest.raises(InvalidRequestError, match="answered 404"):
        compare(tiny, server.url, model="absent")


def test_the_key_goes_only_to_the_url_that_was_given(tiny):
    seen = []

    class Redirects(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            seen.append((self.path, self.headers["Authorization"]))
            self.send_response(307)
            self.send_header("Location", "/elsewhere")
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), Redirects) as redirecting:
        url = f"http://127.0.0.1:{redirecting.server_port}"
        threading.Thread(target=redirecting.serve_forever, daemon=True).start()
        with pytest.raises(InvalidRequestError, match="answered 307"):
            compare(tiny, url, api_key="secret")
        with pytest.raises(InvalidRequestError, match="API key has a character") as refusal:
            compare(tiny, url, api_key="secret\nkey")
        redirecting.shutdown()
    assert seen == [("/v1/models", "Bearer secret")]
    assert "secret" not in str(refusal.value)
    with pytest.raises(InvalidRequestError, match="Could not reach"):
        compare(tiny, url)


def test_other_vocabularies_are_refused_by_name(tiny, server, tmp_path):
    file = save_llama(tmp_path) / "tokenizer.json"
    tokenizer = json.loads(file.read_text())
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary["a"], vocabulary["e"] = vocabulary["e"], vocabulary["a"]
    file.write_text(json.dumps(tokenizer))
    for second in (tiny, server.url):
        with pytest.raises(InvalidRequestError, match=f"{tmp_path} and {second} have different vocabularies"):
            compare(tmp_path, second)


def test_a_long_text_takes_no_more_memory(tiny, other, monkeypatch):
    def lines(copies):
        for _ in range(copies):
            yield from PROSE.splitlines(keepends=True)
            gc.collect()  # It empties Python's free lists, which would count as held.
            held.append(tracemalloc.get_traced_memory()[0])

    monkeypatch.setattr(run, "_PIECE_CHARACTERS", 500)
    monkeypatch.setattr(compare_tally, "_MOST_STRETCHES", 8)
    held = []
    tracemalloc.start()
    tokens = run.compare((str(tiny), {}), (str(other), {}), lines(8), 32, 3)["tokens"]
    tracemalloc.stop()
    # A float for each token would take 32 bytes.
    assert min(held[-2:]) - max(held[:2]) < 4 * tokens


def test_a_text_in_pieces_is_scored_as_a_whole(llm, tiny, other, monkeypatch):
    monkeypatch.setattr(run, "_PIECE_CHARACTERS", 500)
    result = run.compare((str(tiny), {}), (str(other), {}), PROSE.splitlines(keepends=True) * 3, None, 3, True)
    assert result["perplexity_a"] == pytest.approx(llm.perplexity(PROSE * 3, use_tqdm=False)[0].perplexity, rel=1e-12)
    assert sum(stretch["tokens"] for stretch in result["along_the_text"]) == result["tokens"]
    assert len(result["along_the_text"]) <= 512

"""Gives the true logprobs of tokens that other arithmetic has given logprobs to."""

from collections.abc import Iterator
from typing import NamedTuple

from oddsmith.base.checks import require
from oddsmith.base.json_data import json_safe
from oddsmith.frontend.frontend import Ask, under_adapter
from oddsmith.frontend.local import LocalEngine
from oddsmith.outputs import RequestOutput
from oddsmith.sampling_params import SamplingParams
from oddsmith.verification.checks import Check, Measured, ScoredToken

_NO_VALUE = json_safe(float("-inf"))


class ClaimedToken(NamedTuple):
    id: int
    logprob: float | None
    best: int | None
    """The likeliest of the alternatives, if any were listed."""


class ClaimedOutput(NamedTuple):
    number: int
    prompt_ids: list[int]
    """Empty if `tokens` begin with the prompt's."""
    tokens: list[ClaimedToken]


def require_raw(logprobs_mode: str) -> None:
    require(logprobs_mode == "raw_logprobs", "logprobs_mode", f"Only raw logprobs are measured, not {logprobs_mode}.")


def measuring(engine: LocalEngine, claimed: list[ClaimedOutput], adapter: str | None, notes: tuple[str, ...]) -> Check:
    require_raw(engine.config.args.logprobs_mode)
    claimed = [output for output in claimed if any(map(_has_value, output.tokens))]
    require(claimed, "logprobs", "It cannot be repeated to the bit, and has no logprobs of known tokens to measure.")

    def judge(outputs: list[RequestOutput]) -> Measured:
        return Measured([token for pair in zip(claimed, outputs, strict=True) for token in _scored(*pair)])

    return Check(engine.admit_final(under_adapter(map(_ask, claimed), adapter)), judge, notes)


def _has_value(token: ClaimedToken) -> bool:
    return token.logprob is not None and token.logprob > _NO_VALUE


def _ask(output: ClaimedOutput) -> Ask:
    start = max(0, len(output.prompt_ids) - 1)
    params = SamplingParams(max_tokens=0, prompt_logprobs=1, prompt_logprob_start=start, detokenize=False)
    return Ask([*output.prompt_ids, *(token.id for token in output.tokens)], params)


def _scored(claimed: ClaimedOutput, output: RequestOutput) -> Iterator[ScoredToken]:
    assert output.prompt_logprobs is not None
    true = output.prompt_logprobs.arrays[len(claimed.prompt_ids) :]
    for at, token in enumerate(claimed.tokens):
        if token.logprob is not None and _has_value(token) and true.ranks[at]:
            has_same_best = None if token.best is None else token.best == int(true.top_ids[at, 0])
            yield ScoredToken(claimed.number, at, token.logprob, float(true.chosen[at]), has_same_best)

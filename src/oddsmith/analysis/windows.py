"""A stretch of tokens that one request scores."""

import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from oddsmith.base import checks as check
from oddsmith.decoding.report import ScoringParams
from oddsmith.errors import GenerationError, InvalidRequestError
from oddsmith.frontend.frontend import Ask
from oddsmith.logprobs import Logprobs
from oddsmith.outputs import RequestOutput
from oddsmith.sampling_params import scoring_temperature


class Window(NamedTuple):
    token_ids: list[int]
    context_length: int
    """The tokens after these are scored."""

    def ask(
        self,
        top: int = 0,
        entropy: bool = False,
        detokenize: bool = True,
        temperature: float = 1.0,
        mass_mask: bytes = b"",
    ) -> Ask:
        params = ScoringParams(
            max_tokens=0,
            prompt_logprobs=top,
            prompt_logprob_start=self.context_length - 1,
            prompt_logprob_temperature=scoring_temperature(temperature),
            logprobs_mode="raw_logprobs",
            entropy=entropy,
            detokenize=detokenize,
            mass_mask=mass_mask,
        )
        return Ask(self.token_ids, params)

    def scores(self, output: RequestOutput) -> Logprobs:
        return _prompt_scores(output)[self.context_length :]


def _prompt_scores(output: RequestOutput) -> Logprobs:
    if output.error or output.prompt_logprobs is None:
        raise GenerationError(f"Scoring failed. {output.error}")
    return output.prompt_logprobs


def last_mass(output: RequestOutput) -> float:
    """The logprob that any token of a window's `mass_mask` stands in place of its last."""
    masses = _prompt_scores(output)[-1:].arrays.mass
    assert masses is not None
    return float(masses[0])


def checked_stride(stride: object, length: int) -> int:
    return check.integer("stride", length - 1 if stride is None else stride, 1, length - 1)


def behind(start: int | None, ids: list[int]) -> list[int]:
    """The ids behind one start token, so that the first of them has something to follow."""
    if start is None:
        raise InvalidRequestError("The tokenizer has no BOS or EOS token to start from. Give it more context.", "texts")
    return ids if ids[:1] == [start] else [start, *ids]


def windows_along(start: int | None, ids: Iterable[int], length: int, stride: int) -> Iterator[Window]:
    """Scores each token once. After the first, a window of `length` tokens scores its last `stride`."""
    stream = iter(ids)
    seen = behind(start, list(itertools.islice(stream, 1)))
    seen += itertools.islice(stream, length - len(seen))
    if len(seen) < 2:
        raise InvalidRequestError("texts must each have at least one token.", "texts")
    yield Window(seen, 1)
    while new := list(itertools.islice(stream, stride)):
        seen = (seen + new)[-length:]
        yield Window(seen, len(seen) - len(new))

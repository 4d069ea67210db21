"""How each kind of result is drawn in a notebook."""

import itertools
import reprlib
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from oddsmith.display import html
from oddsmith.display.scores import scored_tokens
from oddsmith.display.tokens import Token
from oddsmith.outputs import (
    BeamSearchOutput,
    BeamSearchSequence,
    CompletionOutput,
    Logprobs,
    PerplexityOutput,
    RequestOutput,
    window_scores,
)

_MOST_TOKENS = 2000
_MOST_RESULTS = 10
_MOST_PASSAGES, _MOST_PASSAGES_OF_A_LIST = 20, 41


class _Passage(NamedTuple):
    caption: str
    tokens: Sequence[Token]


def draw(result: object) -> str:
    if isinstance(result, list):
        passages, most = _passages_of_all(result[:_MOST_RESULTS]), _MOST_PASSAGES_OF_A_LIST
        if len(result) > _MOST_RESULTS:
            passages.append(_Passage(f"… and {len(result) - _MOST_RESULTS} more results", []))
    else:
        passages, most = _passages(result), _MOST_PASSAGES
    return html.render("notebook", passages=passages[:most], more=max(0, len(passages) - most), longest=_MOST_TOKENS)


def _passages_of_all(results: Iterable[object]) -> list[_Passage]:
    return [passage for result in results for passage in _passages(result)]


def _passages(result: object) -> list[_Passage]:
    match result:
        case Logprobs():
            return [_passage(result, "", f"{len(result)} tokens")]
        case RequestOutput():
            text = result.prompt or reprlib.repr(result.prompt_token_ids)
            prompt = _passage(result.prompt_logprobs, text, "Prompt", result.error)
            return [prompt, *_passages_of_all(output for output in result.outputs if output.token_ids)]
        case CompletionOutput():
            return [_passage(result.logprobs, result.text, f"Output {result.index}", *_ending(result))]
        case BeamSearchOutput():
            return _passages_of_all(result.sequences)
        case BeamSearchSequence():
            return [_passage(result.logprobs, result.text, "Beam", *_ending(result))]
        case PerplexityOutput():
            caption = f"Perplexity {result.perplexity:.4g}, logprob {result.logprob:.4g}"
            return [_Passage(caption, _first_tokens(window_scores(result)))]
    return [_passage(None, repr(result))]


def _ending(result: CompletionOutput | BeamSearchSequence) -> tuple[str | None, str | None]:
    return result.finish_reason, None if result.score is None else f"score {result.score:.4f}"


def _passage(logprobs: Logprobs | None, text: str, *about: str | None) -> _Passage:
    tokens = [Token(text, None)] if logprobs is None else _first_tokens([logprobs])
    return _Passage(", ".join(filter(None, about)), tokens)


def _first_tokens(parts: Iterable[Logprobs]) -> list[Token]:
    """One more than is shown, so that the view can tell that the text goes on."""
    return list(itertools.islice(scored_tokens(parts), _MOST_TOKENS + 1))

"""The likelihood of given text. Tokens and windows are cut as lm-evaluation-harness cuts them."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from oddsmith.base import checks as check
from oddsmith.base.json_data import JsonObject
from oddsmith.base.sequences import shared_length
from oddsmith.errors import GenerationError, InvalidRequestError
from oddsmith.frontend.chat import ChatPrompt
from oddsmith.frontend.frontend import Ask
from oddsmith.frontend.local import LocalEngine
from oddsmith.outputs import LoglikelihoodOutput, Logprobs, PerplexityOutput, RequestOutput, window_scores
from oddsmith.sampling_params import SamplingParams
from oddsmith.text.chat import message_text
from oddsmith.text.tokenizer import Tokenizer


class Window(NamedTuple):
    token_ids: list[int]
    context_length: int
    """The tokens after these are scored."""
    top: int = 0

    @property
    def params(self) -> SamplingParams:
        return SamplingParams(
            max_tokens=0,
            prompt_logprobs=self.top,
            prompt_logprob_start=self.context_length - 1,
            logprobs_mode="raw_logprobs",
        )

    def ask(self, cache_salt: str | None = None, priority: int = 0) -> Ask:
        return Ask({"prompt_token_ids": self.token_ids, "cache_salt": cache_salt}, self.params, priority)

    def scores(self, output: RequestOutput) -> Logprobs:
        if output.error or output.prompt_logprobs is None:
            raise GenerationError(f"Scoring failed. {output.error}")
        return output.prompt_logprobs[self.context_length :]

    def read(self, output: RequestOutput) -> LoglikelihoodOutput:
        scores = self.scores(output)
        arrays = scores.arrays
        logprobs = arrays.chosen.tolist()
        result = LoglikelihoodOutput(
            math.fsum(logprobs), arrays.token_ids.tolist(), logprobs, bool((arrays.ranks == 1).all())
        )
        window_scores(result).append(scores)
        return result


def _after_start(tokenizer: Tokenizer, name: str, text: object) -> list[int]:
    """A text's ids behind one BOS (else EOS), so that its first token has something to follow."""
    ids = tokenizer.encode(text, add_special_tokens=False) if isinstance(text, str) else check.token_ids(name, text)
    start = tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id
    if start is None:
        raise InvalidRequestError("The tokenizer has no BOS or EOS token to start from. Score with a context.", name)
    return ids if ids[:1] == [start] else [start, *ids]


def pair_window(tokenizer: Tokenizer, pair: object) -> Window:
    """For a context and a continuation, each of them text or token ids."""
    parts = check.items("requests", pair)
    if len(parts) != 2:
        check.refuse("requests", pair, "(context, continuation) pairs")
    context, continuation = parts
    if isinstance(context, str) and isinstance(continuation, str):
        # A space belongs to the word after it, and a word is tokenised as it is in the whole text.
        context_ids = tokenizer.encode(context.rstrip()) if context.strip() else []
        if not context_ids:
            return Window(_after_start(tokenizer, "continuation", context + continuation), 1)
        return Window(context_ids + tokenizer.encode(context + continuation)[len(context_ids) :], len(context_ids))
    context_ids = tokenizer.encode(context) if isinstance(context, str) else check.token_ids("context", context)
    if not context_ids:
        return Window(_after_start(tokenizer, "continuation", continuation), 1)
    if isinstance(continuation, str):
        continuation = tokenizer.encode(continuation, add_special_tokens=False)
    return Window(context_ids + check.token_ids("continuation", continuation), len(context_ids))


def rolling_windows(tokenizer: Tokenizer, text: object, length: int, stride: int) -> Iterator[Window]:
    ids = tokenizer.encode(text, add_special_tokens=False) if isinstance(text, str) else check.token_ids("texts", text)
    return windows_along(tokenizer, ids, length, stride)


def windows_along(tokenizer: Tokenizer, ids: Iterable[int], length: int, stride: int) -> Iterator[Window]:
    """Scores each token once. After the first, a window of `length` tokens scores its last `stride`."""
    stream = iter(ids)
    seen = _after_start(tokenizer, "texts", list(itertools.islice(stream, 1)))
    seen += itertools.islice(stream, length - len(seen))
    if len(seen) < 2:
        raise InvalidRequestError("texts must each have at least one token.", "texts")
    yield Window(seen, 1)
    while new := list(itertools.islice(stream, stride)):
        seen = (seen + new)[-length:]
        yield Window(seen, len(seen) - len(new))


def assistant_turns(
    tokenizer: Tokenizer, render: Callable[..., ChatPrompt], messages: list[JsonObject]
) -> tuple[list[int], list[int]]:
    """A conversation's tokens, and the positions of those that the assistant wrote, its end of turn included."""
    text = render(messages).text
    ids, positions = tokenizer.encode(text, add_special_tokens=False), set[int]()
    for index in (index for index, message in enumerate(messages) if index and message["role"] == "assistant"):
        before = render(messages[:index], add_generation_prompt=True).text
        through = render(messages[: index + 1]).text.rstrip()
        # Some templates add to the last turn, such as empty reasoning. What follows its words is still the same.
        words = message_text(messages[index]).strip()
        turn = through[len(before) :]
        if words and not text.startswith(through):
            turn = words + through.rpartition(words)[2]
        if not text.startswith(before) or (start := text.find(turn, len(before))) < 0:
            raise InvalidRequestError(
                f"The chat template rewrites message {index} later on. Score it as a context and a continuation.",
                "messages",
            )
        first, last = (tokenizer.encode(part, add_special_tokens=False) for part in (before, text[: start + len(turn)]))
        positions.update(range(max(1, shared_length(first, ids)), min(len(last), len(ids))))
    if not positions:
        check.refuse("messages", messages, "a conversation with an assistant's turn to score")
    return ids, sorted(positions)


def join_windows(parts: list[LoglikelihoodOutput]) -> PerplexityOutput:
    logprobs = [logprob for part in parts for logprob in part.token_logprobs]
    whole = PerplexityOutput(math.fsum(logprobs), [token for part in parts for token in part.token_ids], logprobs)
    window_scores(whole).extend(scores for part in parts for scores in window_scores(part))
    return whole


def score_text(engine: LocalEngine, text: str, top: int) -> PerplexityOutput:
    """With so many alternatives for each token."""
    length = engine.config.max_model_len
    windows = [window._replace(top=top) for window in rolling_windows(engine.tokenizer, text, length, length - 1)]
    outputs = dict(engine.run(engine.admit_final([window.ask() for window in windows])))
    return join_windows([window.read(outputs[index]) for index, window in enumerate(windows)])

"""A request in flight, and the outputs that it owes."""

import copy
import time
from collections.abc import Callable
from typing import NamedTuple

from oddsmith.decoding.continuation import RequestSpec
from oddsmith.decoding.search import Settled
from oddsmith.decoding.step import start_search
from oddsmith.logprobs import LogprobArrays, concatenate
from oddsmith.outputs import CompletionOutput, RequestMetrics, RequestOutput
from oddsmith.sampling_params import RequestOutputKind


class _Sent(NamedTuple):
    tokens: int = 0
    characters: int = 0
    finished: bool = False


class Request:
    def __init__(
        self,
        id: str,
        spec: RequestSpec,
        rank: tuple[int, int],
        token_bytes: Callable[[int], bytes],
        arrival_time: float,
    ) -> None:
        self.id, self.spec, self.rank = id, spec, rank
        self.metrics = RequestMetrics(arrival_time)
        self.num_cached_tokens = 0
        self._token_bytes = token_bytes
        self._sent: dict[int, _Sent] = {}
        self._sending: dict[int, _Sent] = {}
        self.restart()

    def restart(self) -> None:
        """Starts from the prompt. Results repeat, so all that is kept is how much has been sent."""
        self.search = start_search(self.spec)
        self._prompt_scores: list[LogprobArrays] = []
        self.scored = 0
        if report := self.spec.prompt_report:
            self.add_prompt_scores(
                report.unscored(self.spec.prompt_ids[: (self.spec.params.prompt_logprob_start or 0) + 1])
            )

    def add_prompt_scores(self, scores: LogprobArrays) -> None:
        self._prompt_scores.append(scores)
        self.scored += len(scores)

    def output(self) -> RequestOutput | None:
        """What is due since `mark_sent`, if anything is."""
        spec, search, kind = self.spec, self.search, self.spec.params.output_kind
        if kind is RequestOutputKind.FINAL_ONLY and not search.finished:
            return None
        results = dict(enumerate(search.settled()))
        now = {
            i: _Sent(result.tokens, result.characters, result.finished or search.finished)
            for i, result in results.items()
        }
        fresh = [i for i in now if now[i] != self._sent.get(i, _Sent())]
        catching_up = any(now.get(i, _Sent()) < sent for i, sent in self._sent.items())
        if not search.finished and (catching_up or not fresh):
            return None
        self._sending = now
        if kind is RequestOutputKind.DELTA:
            completions = [self._completion(i, results[i], self._sent.get(i, _Sent())) for i in fresh]
        else:
            completions = [self._completion(i, result, _Sent()) for i, result in results.items()]
        has_scores = self.scored == len(spec.prompt_ids) and not (kind is RequestOutputKind.DELTA and self._sent)
        if search.finished:
            self.metrics.finished_time = time.time()
        return RequestOutput(
            request_id=self.id,
            prompt=spec.prompt,
            prompt_token_ids=spec.prompt_ids[:],
            prompt_logprobs=spec.view(self._prompt_scores, self._token_bytes) if has_scores else None,
            outputs=completions,
            finished=search.finished,
            metrics=copy.copy(self.metrics),
            num_cached_tokens=self.num_cached_tokens,
            seed=spec.seed,
            error=search.error,
        )

    def mark_sent(self) -> None:
        self._sent = self._sending

    def _completion(self, index: int, result: Settled, since: _Sent) -> CompletionOutput:
        spec, source = self.spec, result.continuation
        completion = CompletionOutput(
            index=index,
            text=source.detokenizer.text[since.characters : result.characters] if spec.params.detokenize else "",
            token_ids=source.token_ids[since.tokens : result.tokens],
            cumulative_logprob=source.cumulative_logprob if (result.finished if spec.ranked else spec.report) else None,
            logprobs=None,
            score=result.score,
        )
        rows = source.logprobs[since.tokens : result.tokens]
        if self.search.finished and len(rows) > 1 and rows[0].full is None:
            rows = [concatenate(rows)]  # Small rows cost less joined than as slices of their batches.
        completion.logprobs = spec.output_view(rows, source.token_ids, since.tokens, self._token_bytes)
        if result.finished:
            completion.finish_reason, completion.stop_reason = source.finish_reason, source.stop_reason
        elif self.search.finished:  # It failed, or it had no tokens to generate.
            completion.finish_reason, completion.stop_reason = (
                "error" if self.search.error else "length",
                self.search.error,
            )
        return completion

"""The core's state of one request, and the deltas that it owes."""

from typing import NamedTuple

from oddsmith.decoding.continuation import Continuation, Controls
from oddsmith.decoding.request import Request
from oddsmith.decoding.search import Settled
from oddsmith.decoding.step import start_search
from oddsmith.engine.deltas import Delta, Piece, Start
from oddsmith.engine.sequence import Sequence
from oddsmith.logprobs import LogprobArrays, concatenate
from oddsmith.outputs import EmbeddingOutput


class _Sent(NamedTuple):
    tokens: int = 0
    characters: int = 0
    finished: bool = False


class ActiveRequest:
    def __init__(self, request: Request, controls: Controls, streams: bool) -> None:
        """Unless it `streams`, its one delta comes at the end."""
        self.request, self._streams = request, streams
        self.search = start_search(request, controls)
        self.sequences: dict[Continuation, Sequence[Continuation]] = {}
        self.num_cached_tokens = 0
        self.first_scheduled_time: float | None = None
        self.first_token_time: float | None = None
        self.pooled: EmbeddingOutput | None = None
        self.scored = 0
        """How many of the prompt's tokens have their entry."""
        self._prompt_scores: list[LogprobArrays] = []
        self._sent: dict[int, _Sent] = {}
        if report := request.prompt_report:
            skipped = (request.params.prompt_logprob_start or 0) + 1
            self.add_prompt_scores(report.unscored(request.prompt_ids[:skipped]))

    def add_prompt_scores(self, scores: LogprobArrays) -> None:
        self._prompt_scores.append(scores)
        self.scored += len(scores)

    def take_delta(self) -> Delta | None:
        """What has been settled since the last one, if anything has."""
        search = self.search
        if not (self._streams or search.finished):
            return None
        is_first, pieces = not self._sent, []
        for index, settled in enumerate(search.settled()):
            now = _Sent(settled.tokens, settled.characters, settled.finished or search.finished)
            if now != (since := self._sent.get(index, _Sent())):
                pieces.append(self._piece(index, settled, since))
                self._sent[index] = now
        if not (pieces or search.finished):
            return None
        return Delta(self.request.id, pieces, search.finished, search.error, self._start() if is_first else None)

    def _start(self) -> Start:
        scores = self._prompt_scores if self.scored == len(self.request.prompt_ids) else None
        return Start(scores, self.num_cached_tokens, self.first_scheduled_time, self.first_token_time, self.pooled)

    def _piece(self, index: int, settled: Settled, since: _Sent) -> Piece:
        request, source = self.request, settled.continuation
        rows = source.logprobs[since.tokens : settled.tokens]
        if len(rows) > 1 and rows[0].full is None:
            rows = [concatenate(rows)]  # Small rows cost less joined than as slices of their batches.
        text = source.detokenizer.text[since.characters : settled.characters]
        has_total = settled.finished if request.ranked else request.report is not None
        finish_reason, stop_reason = self._ending(settled)
        return Piece(
            output=index,
            token_start=since.tokens,
            text_start=since.characters,
            token_ids=source.generated(since.tokens, settled.tokens),
            text=text if request.params.detokenize else "",
            logprobs=rows,
            cumulative_logprob=source.cumulative_logprob if has_total else None,
            finish_reason=finish_reason,
            stop_reason=stop_reason,
            score=settled.score,
            masks=source.masks[since.tokens : settled.tokens],
        )

    def _ending(self, settled: Settled) -> tuple[str | None, int | str | None]:
        if settled.finished:
            return settled.continuation.finish_reason, settled.continuation.stop_reason
        if self.search.error:
            return "error", self.search.error
        if self.search.finished:  # It had no tokens to generate.
            return "length", None
        return None, None

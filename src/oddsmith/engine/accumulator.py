"""Joins a request's deltas into its outputs, for every front door.

It holds the result once, however slowly that is read: a late reader just gets a larger delta. A request that is
replayed starts again from its prompt. What comes a second time is checked against the first, and dropped.
"""

import dataclasses
import time
from collections.abc import Callable, Sequence

from oddsmith.base.arrays import Ints
from oddsmith.decoding.request import Request
from oddsmith.engine.deltas import Delta, Piece, Start
from oddsmith.logprobs import CONTEXT_TOKENS, FlatLogprobs, LogprobArrays, Logprobs, concatenate
from oddsmith.outputs import CompletionOutput, RequestMetrics, RequestOutput, SamplingMask
from oddsmith.sampling_params import RequestOutputKind

_DIVERGED = "The engine restarted, and the request did not repeat its tokens. Its logits processors must be pure."


def _last_rows(parts: Sequence[LogprobArrays], count: int) -> list[LogprobArrays]:
    rows = []
    for part in reversed(parts):
        if count <= 0:
            break
        rows.append(part if len(part) <= count else part[len(part) - count :])
        count -= len(part)
    return rows[::-1]


def _joined(parts: list[LogprobArrays], new: list[LogprobArrays]) -> list[LogprobArrays]:
    """Parts merge as the digits of a binary counter carry, so a long output has few and is seldom copied."""
    parts = [*parts, *new]
    while len(parts) > 1 and parts[-1].full is None and len(parts[-2]) <= len(parts[-1]):
        parts[-2:] = [concatenate(parts[-2:])]
    return parts


@dataclasses.dataclass
class _Track:
    """One output so far, and how much of it has been read."""

    whole: CompletionOutput
    logprobs: list[LogprobArrays] = dataclasses.field(default_factory=list)
    masks: list[Ints] = dataclasses.field(default_factory=list)
    tokens_read: int = 0
    characters_read: int = 0

    def contradicts(self, piece: Piece) -> bool:
        whole, end = self.whole, piece.token_start + len(piece.token_ids)
        old_tokens = whole.token_ids[piece.token_start : end]
        old_text = whole.text[piece.text_start : piece.text_start + len(piece.text)]
        ends_early = piece.finish_reason not in (None, "error") and end < len(whole.token_ids)
        return ends_early or piece.token_ids[: len(old_tokens)] != old_tokens or not piece.text.startswith(old_text)

    def add(self, piece: Piece) -> None:
        """Each field catches up on its own, so a replay also mends a call that Ctrl-C cut short."""
        whole, end = self.whole, piece.token_start + len(piece.token_ids)
        if whole.finish_reason or end < len(whole.token_ids):
            return
        whole.token_ids += piece.token_ids[len(whole.token_ids) - piece.token_start :]
        whole.text += piece.text[len(whole.text) - piece.text_start :]
        self.masks += piece.masks[len(self.masks) - piece.token_start :]
        if piece.logprobs:
            self.logprobs = _joined(self.logprobs, _last_rows(piece.logprobs, end - sum(map(len, self.logprobs))))
        whole.cumulative_logprob, whole.score = piece.cumulative_logprob, piece.score
        whole.stop_reason, whole.finish_reason = piece.stop_reason, piece.finish_reason

    def is_behind(self, piece: Piece) -> bool:
        """Whether the piece has anything that has not been read."""
        return (
            piece.token_start + len(piece.token_ids) > self.tokens_read
            or piece.text_start + len(piece.text) > self.characters_read
            or (piece.finish_reason is not None and self.whole.finish_reason is None)
        )


class Accumulator:
    def __init__(
        self,
        request: Request,
        name: str,
        token_bytes: Callable[[int], bytes],
        on_readable: Callable[["Accumulator"], None],
        arrival_time: float | None = None,
    ) -> None:
        self.request, self.name = request, name
        self.finished = False
        self.weight_version: int | None = None
        self._token_bytes = token_bytes if request.params.detokenize else None
        self._on_readable = on_readable
        self._kind = request.params.output_kind
        self._error: str | None = None
        self._failure: Exception | None = None
        self._tracks: dict[int, _Track] = {}
        self._unread: set[int] = set()
        self._start = Start(None, 0, None, None)
        self._arrival_time = arrival_time or time.time()
        self._finished_time: float | None = None
        self._has_been_read = self._read_to_end = False

    def record(self, delta: Delta) -> None:
        if delta.start and self._start.first_scheduled_time is None:
            self._start = delta.start
        for piece in delta.pieces:
            track = self._track(piece.output)
            if track.contradicts(piece):
                self.end("error", _DIVERGED)
                return
            if track.is_behind(piece):
                self._unread.add(piece.output)
            track.add(piece)
        if delta.finished:
            self.end("error" if delta.error else "stop", delta.error)
        else:
            self.announce()

    def end(self, reason: str, error: str | None = None) -> None:
        """Gives `reason` to the outputs that have none yet."""
        for index in self._indexes() or [0]:
            whole = self._track(index).whole
            if not whole.finish_reason:
                self._unread.add(index)
                whole.stop_reason, whole.finish_reason = error, reason
        self._error, self._finished_time, self.finished = error, time.time(), True
        self.announce()

    def fail(self, failure: Exception) -> None:
        """The reader gets this in place of an output."""
        self._failure, self.finished = failure, True
        self.announce()

    def announce(self) -> None:
        if self.readable:
            self._on_readable(self)

    @property
    def readable(self) -> bool:
        if self.finished:
            return not self._read_to_end
        return bool(self._unread) and self._kind is not RequestOutputKind.FINAL_ONLY

    def read(self) -> RequestOutput:
        if self._failure:
            raise self._failure
        request, start, is_delta = self.request, self._start, self._kind is RequestOutputKind.DELTA
        scores = None if is_delta and self._has_been_read else start.prompt_logprobs
        indexes = sorted(self._unread) if is_delta else self._indexes()
        times = self._arrival_time, start.first_scheduled_time, start.first_token_time, self._finished_time
        output = RequestOutput(
            request_id=self.name,
            prompt=request.prompt,
            prompt_token_ids=list(request.prompt_ids),
            prompt_logprobs=None if scores is None else self._view(scores),
            outputs=[self._read_track(self._track(index), is_delta) for index in indexes],
            finished=self.finished,
            metrics=RequestMetrics(*times),
            num_cached_tokens=start.num_cached_tokens,
            seed=request.seed,
            error=self._error,
            lora_request=request.lora_request,
            pooled=start.pooled,
            weight_version=self.weight_version,
            healed_token_ids=list(request.healed_ids) if request.params.token_healing else None,
        )
        self._unread.clear()
        self._has_been_read, self._read_to_end = True, self.finished
        return output

    def _indexes(self) -> Sequence[int]:
        """A beam search may return fewer than n."""
        return sorted(self._tracks) if self.request.params.use_beam_search else range(self.request.params.n)

    def _track(self, index: int) -> _Track:
        if index not in self._tracks:
            total = 0.0 if self.request.report and not self.request.ranked else None
            self._tracks[index] = _Track(
                CompletionOutput(index, "", [], total, None, lora_request=self.request.lora_request)
            )
        return self._tracks[index]

    def _read_track(self, track: _Track, is_delta: bool) -> CompletionOutput:
        whole = track.whole
        tokens, characters = (track.tokens_read, track.characters_read) if is_delta else (0, 0)
        track.tokens_read, track.characters_read = len(whole.token_ids), len(whole.text)
        output = dataclasses.replace(whole, text=whole.text[characters:], token_ids=whole.token_ids[tokens:])
        if self.request.mask_width:
            output.sampling_mask = SamplingMask(track.masks[tokens:])
        if report := self.request.report:
            rows = _last_rows(track.logprobs, len(output.token_ids)) or [report.unscored([])]
            output.logprobs = self._view(rows, whole.token_ids[max(0, tokens - CONTEXT_TOKENS) : tokens])
        return output

    def _view(self, parts: Sequence[LogprobArrays], context: Sequence[int] = ()) -> Logprobs:
        kind = FlatLogprobs if self.request.params.flat_logprobs else Logprobs
        report = self.request.report or self.request.prompt_report
        return kind(parts, self._token_bytes, context, bool(report and report.as_logits))

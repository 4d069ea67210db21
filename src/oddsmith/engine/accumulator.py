"""The parent's record of a request that runs in the engine process."""

import dataclasses
import pickle
import time
import uuid
from collections.abc import Callable

from oddsmith.base import checks as check
from oddsmith.decoding.continuation import RequestSpec
from oddsmith.engine.messages import Add, Piece, Progress
from oddsmith.errors import EngineDeadError
from oddsmith.frontend.prompts import TokensPrompt
from oddsmith.logprobs import LogprobArrays
from oddsmith.outputs import CompletionOutput, RequestMetrics, RequestOutput
from oddsmith.sampling_params import RequestOutputKind

_DIVERGED = "The engine restarted, and the request did not repeat its tokens. Its logits processors must be pure."


@dataclasses.dataclass
class _Track:
    """One output so far, and how much of it the reader and the current engine process have each passed."""

    whole: CompletionOutput
    logprobs: list[LogprobArrays] = dataclasses.field(default_factory=list)
    """One row for each token."""
    read: tuple[int, int] = (0, 0)
    computed: tuple[int, int] = (0, 0)

    def add(self, piece: Piece) -> bool:
        """Takes what is new in a piece. False if the rest contradicts what came before a restart."""
        whole, (tokens, characters) = self.whole, self.computed
        self.computed = tokens + len(piece.token_ids), characters + len(piece.text)
        old_tokens, old_text = whole.token_ids[tokens : self.computed[0]], whole.text[characters : self.computed[1]]
        if piece.token_ids[: len(old_tokens)] != old_tokens or not piece.text.startswith(old_text):
            return False
        if piece.finish_reason not in (None, "error") and self.computed[0] < len(whole.token_ids):
            return False
        if not whole.finish_reason and self.computed[0] >= len(whole.token_ids):
            whole.token_ids += piece.token_ids[len(old_tokens) :]
            whole.text += piece.text[len(old_text) :]
            if piece.logprobs:
                self.logprobs += [piece.logprobs[i : i + 1] for i in range(len(old_tokens), len(piece.logprobs))]
            whole.cumulative_logprob, whole.score = piece.cumulative_logprob, piece.score
            whole.finish_reason, whole.stop_reason = piece.finish_reason, piece.stop_reason
        return True


class Transcript:
    """It holds the result once, however slowly that is read: a late reader just gets a larger delta."""

    def __init__(self, spec: RequestSpec, name: str, priority: int, token_bytes: Callable[[int], bytes]) -> None:
        self.spec, self.name, self._token_bytes = spec, name, token_bytes
        params = dataclasses.replace(spec.params, seed=spec.seed, output_kind=RequestOutputKind.DELTA)
        prompt = TokensPrompt(prompt_token_ids=spec.prompt_ids)
        if spec.cache_salt is not None:
            prompt["cache_salt"] = spec.cache_salt
        params.truncate_prompt_tokens = None
        slow = bool(spec.grammar or params.bad_words or params.logits_processors or params.extra_args)
        self.add = Add(uuid.uuid4().hex, prompt, pickle.dumps(params), check.priority(priority), time.time(), slow)
        self.crashes = 0
        self.finished = False
        self.error: str | None = None
        self.failure: EngineDeadError | None = None
        self._tracks: dict[int, _Track] = {}
        self._unread: set[int] = set()
        self._first: Progress | None = None
        self._metrics = RequestMetrics(self.add.arrival_time)
        self._has_been_read = self._read_to_end = False

    def _track(self, index: int) -> _Track:
        if index not in self._tracks:
            self._tracks[index] = _Track(CompletionOutput(index, "", [], None, None))
        return self._tracks[index]

    def rewind(self) -> None:
        """The next progress will come from a new process, which starts again from the prompt."""
        for track in self._tracks.values():
            track.computed = (0, 0)

    def record(self, progress: Progress) -> None:
        if self._first is None:
            self._first, self._metrics = progress, progress.metrics or self._metrics
        for piece in progress.pieces:
            track = self._track(piece.output)
            before = len(track.whole.token_ids), len(track.whole.text), track.whole.finish_reason
            if not track.add(piece):
                self.end("error", _DIVERGED)
                return
            if before != (len(track.whole.token_ids), len(track.whole.text), track.whole.finish_reason):
                self._unread.add(piece.output)
        if progress.finished:
            self.end("error" if progress.error else "stop", progress.error)

    def end(self, reason: str, error: str | None = None) -> None:
        """Gives `reason` to the outputs that have none yet."""
        self.finished, self.error, self._metrics.finished_time = True, error, time.time()
        searching = self.spec.params.use_beam_search  # It may return fewer than n.
        for index in list(self._tracks) or [0] if searching else range(self.spec.params.n):
            whole = self._track(index).whole
            if not whole.finish_reason:
                whole.finish_reason, whole.stop_reason = reason, error
                self._unread.add(index)

    @property
    def readable(self) -> bool:
        if self.finished:
            return not self._read_to_end
        return bool(self._unread) and self.spec.params.output_kind is not RequestOutputKind.FINAL_ONLY

    def read(self) -> RequestOutput:
        if self.failure:
            raise self.failure
        spec, first = self.spec, self._first
        delta = spec.params.output_kind is RequestOutputKind.DELTA
        scores = None if first is None or (delta and self._has_been_read) else first.prompt_logprobs
        outputs = [
            self._read_track(self._tracks[index], delta) for index in sorted(self._unread if delta else self._tracks)
        ]
        self._unread.clear()
        self._has_been_read, self._read_to_end = True, self.finished
        return RequestOutput(
            request_id=self.name,
            prompt=spec.prompt,
            prompt_token_ids=spec.prompt_ids,
            prompt_logprobs=None if scores is None else spec.view([scores], self._token_bytes),
            outputs=outputs,
            finished=self.finished,
            metrics=RequestMetrics(**vars(self._metrics)),
            num_cached_tokens=first.num_cached_tokens if first else 0,
            seed=spec.seed,
            error=self.error,
        )

    def _read_track(self, track: _Track, delta: bool) -> CompletionOutput:
        whole, (tokens, characters) = track.whole, track.read if delta else (0, 0)
        track.read = len(whole.token_ids), len(whole.text)
        output = CompletionOutput(**vars(whole))
        output.text, output.token_ids = whole.text[characters:], whole.token_ids[tokens:]
        output.logprobs = self.spec.output_view(track.logprobs[tokens:], whole.token_ids, tokens, self._token_bytes)
        return output

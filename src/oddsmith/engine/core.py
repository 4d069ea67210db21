"""The engine's core: submit requests, step, abort. It trusts what it is given, and only a driver calls it."""

import math
import time
from collections import defaultdict
from collections.abc import Iterable

from oddsmith.backends.sampler import Logits
from oddsmith.decoding.compiler import ControlCompiler
from oddsmith.decoding.continuation import Continuation
from oddsmith.decoding.request import Request
from oddsmith.decoding.search import Move
from oddsmith.decoding.step import Due, advance
from oddsmith.engine.active_request import ActiveRequest
from oddsmith.engine.blocks import adapted_root, private_root, shared_root
from oddsmith.engine.cache import Cache
from oddsmith.engine.deltas import Delta
from oddsmith.engine.prompt_scores import score_prompts
from oddsmith.engine.resolve import EngineConfig
from oddsmith.engine.runner import Runner, slots_of
from oddsmith.engine.scheduler import Scheduler
from oddsmith.engine.sequence import Rank, Schedule, Sequence, Work
from oddsmith.engine.speculator import Speculator
from oddsmith.outputs import EngineStats
from oddsmith.sampling_params import RequestOutputKind


class EngineCore:
    def __init__(
        self, config: EngineConfig, runner: Runner, compiler: ControlCompiler, always_streams: bool = False
    ) -> None:
        """It starts with an empty cache. Unless it `always_streams`, a FINAL_ONLY request gets a single delta."""
        args = config.args
        self._runner, self._compiler, self._always_streams = runner, compiler, always_streams
        self._caches_prefixes = args.enable_prefix_caching
        self._scheduler = Scheduler(Cache[Continuation](config.num_blocks, config.footprint), args.max_num_seqs)
        self._speculator = Speculator(self._scheduler, args.num_speculative_tokens, config.vocab_size)
        self._requests: dict[int, ActiveRequest] = {}
        self._epoch = 0

    def __len__(self) -> int:
        return len(self._requests)

    def submit(self, requests: list[Request]) -> None:
        for request, controls in zip(requests, self._compiler.compile(requests), strict=True):
            streams = self._always_streams or request.params.output_kind is not RequestOutputKind.FINAL_ONLY
            self._requests[request.id] = active = ActiveRequest(request, controls, streams)
            rank, (root, cacheable) = Rank(request.priority, request.caller, request.id), self._caching(request)
            for continuation in active.search.first:
                active.sequences[continuation] = self._scheduler.add(continuation, rank, root, cacheable)

    def abort(self, request_ids: Iterable[int]) -> None:
        for request_id in request_ids:
            if active := self._requests.pop(request_id, None):
                for sequence in active.sequences.values():
                    self._scheduler.remove(sequence)

    def forget_prefixes(self) -> None:
        """Later requests find nothing of what earlier ones have computed, or are still to."""
        self._epoch += 1

    def step(self) -> list[Delta]:
        schedule = self._scheduler.schedule()
        self._speculator.add_drafts(schedule)
        self._runner.run(schedule, self._scheduler.cache.pool.touched)
        self._scheduler.commit(schedule)

        furthest = self._note_progress(schedule)
        score_prompts(self._runner, furthest)
        self._decode([work for work in schedule.work if not work.sequence.gap])
        self._speculator.drop_drafts(schedule)

        deltas = [delta for active in furthest if (delta := active.take_delta())]
        self.abort(delta.request_id for delta in deltas if delta.finished)
        return deltas

    def stats(self) -> EngineStats:
        scheduler, pool = self._scheduler, self._scheduler.cache.pool
        running = len({sequence.source.request.id for sequence in scheduler.running})
        waiting = len(self._requests) - running
        return EngineStats(running, waiting, pool.capacity, pool.held, pool.touched, scheduler.preemptions)

    def _caching(self, request: Request) -> tuple[bytes, float]:
        """Whose blocks it may share, and how many of its tokens stay in the prefix cache."""
        if request.params.skip_reading_prefix_cache or not self._caches_prefixes:
            return private_root(request.id), 0  # Its own samples still share.
        root = shared_root(request.cache_salt, self._epoch)
        if request.adapter:
            root = adapted_root(root, request.adapter.digest)
        if request.params.use_beam_search:
            return root, len(request.prompt_ids)  # Dead beams would flush the cache.
        return root, math.inf

    def _active(self, continuation: Continuation) -> ActiveRequest:
        return self._requests[continuation.request.id]

    def _note_progress(self, schedule: Schedule[Continuation]) -> dict[ActiveRequest, Sequence[Continuation]]:
        """The requests in a schedule, each with the sequence of it that has come furthest."""
        furthest: dict[ActiveRequest, Sequence[Continuation]] = {}
        for sequence, start, _, _ in schedule.work:
            active = self._active(sequence.source)
            if active.first_scheduled_time is None:
                active.first_scheduled_time, active.num_cached_tokens = time.time(), start
            if sequence.computed > furthest.setdefault(active, sequence).computed:
                furthest[active] = sequence
        return furthest

    def _decode(self, computed: list[Work[Continuation]]) -> None:
        """Chooses a token for each sequence, and goes on choosing for as long as its draft proves right."""
        positions: list[tuple[Work[Continuation], int]] = []
        slots: list[int] = []
        for work in computed:
            active, last = self._active(work.sequence.source), work.sequence.computed - 1
            if active.request.max_tokens == 0:
                active.search.finished = True
            if not active.search.finished:
                active.first_token_time = active.first_token_time or time.time()
                positions += [(work, drafted) for drafted in range(len(work.draft) + 1)]
                slots += slots_of(work.sequence.blocks, last, last + len(work.draft) + 1)
        remaining = iter(positions)
        adapters = [work.sequence.source.request.adapter for work, _ in positions]
        for logits in self._runner.logits(slots, adapters):
            rounds: dict[int, list[tuple[Work[Continuation], Logits]]] = defaultdict(list)
            for row, (work, drafted) in zip(logits, remaining, strict=False):
                rounds[drafted].append((work, row))
            for drafted in sorted(rounds):
                self._choose(rounds[drafted], drafted)

    def _choose(self, rows: list[tuple[Work[Continuation], Logits]], drafted: int) -> None:
        """The rows are the logits after so many tokens of each draft."""
        due = []
        for work, logits in rows:
            continuation = work.sequence.source
            search = self._active(continuation).search
            if not search.finished and self._speculator.accepts(work, drafted):
                due.append(Due(search, continuation, logits))
        for move in advance(self._runner.sampler, due):
            self._follow(move)

    def _follow(self, move: Move) -> None:
        sequences = self._active(move.parent).sequences
        for branch in self._scheduler.branch(sequences.pop(move.parent), move.successors):
            sequences[branch.source] = branch

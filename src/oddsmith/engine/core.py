"""The engine's core: submit requests, step, abort. It trusts what it is given, and only a driver calls it."""

import math
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import TypeVar

from oddsmith.backends.sampler import Logits
from oddsmith.config import most_guesses
from oddsmith.decoding.claims import has_departed, stand_in_for
from oddsmith.decoding.compiler import ControlCompiler
from oddsmith.decoding.continuation import Continuation
from oddsmith.decoding.request import Request
from oddsmith.decoding.search import Move
from oddsmith.decoding.step import Due, advance
from oddsmith.engine.active_request import ActiveRequest
from oddsmith.engine.blocks import adapted_root, private_root, shared_root
from oddsmith.engine.cache import Cache
from oddsmith.engine.deltas import Delta
from oddsmith.engine.draft_model import DraftModelProposer
from oddsmith.engine.loaded_model import LoadedModel
from oddsmith.engine.prompt_scores import score_prompts
from oddsmith.engine.proposers import proposers_with
from oddsmith.engine.resolve import EngineConfig
from oddsmith.engine.runner import slots_of
from oddsmith.engine.scheduler import Scheduler
from oddsmith.engine.sequence import Rank, Schedule, Sequence, Work
from oddsmith.engine.speculator import Speculator
from oddsmith.outputs import EngineStats
from oddsmith.sampling_params import RequestOutputKind

_Owner = TypeVar("_Owner")


class EngineCore:
    def __init__(
        self, config: EngineConfig, model: LoadedModel, compiler: ControlCompiler, always_streams: bool = False
    ) -> None:
        """It starts with an empty cache. Unless it `always_streams`, a FINAL_ONLY request gets a single delta."""
        args = config.args
        self._runner, self._compiler, self._always_streams = model.runner(), compiler, always_streams
        self._caches_prefixes = args.enable_prefix_caching
        self._scheduler = Scheduler(Cache[Continuation](config.num_blocks, config.footprint), args.max_num_seqs)
        draft_model = DraftModelProposer(config, model.draft.runner(), self._root_of) if model.draft else None
        self._speculator = Speculator(
            self._scheduler, most_guesses(args), config.vocab_size, proposers_with(draft_model)
        )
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
                source = stand_in_for(continuation) if request.claims else continuation
                active.sequences[continuation] = self._scheduler.add(source, rank, root, cacheable)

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
        claimed = [work.sequence for work in schedule.work if self._is_stand_in(work.sequence.source)]
        self._decode([work for work in schedule.work if not (work.sequence.gap or work.sequence in claimed)])
        self._follow_claims(claimed)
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

    def _root_of(self, request: Request) -> bytes:
        return self._caching(request)[0]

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
                self._end_with_prompt(active, work.sequence)
            if not active.search.finished:
                active.first_token_time = active.first_token_time or time.time()
                positions += [(work, drafted) for drafted in range(len(work.draft) + 1)]
                slots += slots_of(work.sequence.blocks, last, last + len(work.draft) + 1)
        adapters = [work.sequence.source.request.adapter for work, _ in positions]
        for drafted, rows in _rounds(positions, self._runner.logits(slots, adapters)):
            self._choose(rows, drafted)

    def _is_stand_in(self, source: Continuation) -> bool:
        return bool(source.request.claims) and source not in self._active(source).sequences

    def _follow_claims(self, sequences: list[Sequence[Continuation]]) -> None:
        """Has each sample choose its tokens as far as its claim has been computed."""
        positions: list[tuple[Continuation, int]] = []
        slots: list[int] = []
        for sequence in sequences:
            sample = self._active(sequence.source).search.first[sequence.source.index]
            own = slots_of(sequence.blocks, len(sample.token_ids) - 1, sequence.computed)
            positions += [(sample, ahead) for ahead in range(len(own))]
            slots += own
        following = {sample for sample, _ in positions}
        adapters = [sample.request.adapter for sample, _ in positions]
        for _, rows in _rounds(positions, self._runner.logits(slots, adapters)):
            due = [Due(self._active(sample).search, sample, row) for sample, row in rows if sample in following]
            for move in advance(self._runner.sampler, due):
                if not move.successors:
                    following.remove(move.parent)
                    self._follow(move)
                elif has_departed(move.parent):
                    following.remove(move.parent)
                    self._drop_claim(move.parent)

    def _drop_claim(self, sample: Continuation) -> None:
        """The sample starts again as itself, and finds what its stand-in got right in the prefix cache."""
        sequences = self._active(sample).sequences
        claimed = sequences[sample]
        self._scheduler.remove(claimed)
        sequences[sample] = self._scheduler.add(sample, claimed.rank, claimed.root, claimed.cacheable)

    def _end_with_prompt(self, active: ActiveRequest, sequence: Sequence[Continuation]) -> None:
        active.search.finished = True
        if pooling := active.request.pooling:
            with active.search.contained():
                active.pooled = pooling.pool(
                    self._runner.hidden_states, slots_of(sequence.blocks, 0, sequence.computed)
                )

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


def _rounds(
    positions: list[tuple[_Owner, int]], slices: Iterable[Iterable[Logits]]
) -> Iterator[tuple[int, list[tuple[_Owner, Logits]]]]:
    """Each position is an owner, and how far ahead of it its logits are. Those equally far ahead come together."""
    remaining = iter(positions)
    for logits in slices:
        rounds: dict[int, list[tuple[_Owner, Logits]]] = defaultdict(list)
        for row, (owner, ahead) in zip(logits, remaining, strict=False):
            rounds[ahead].append((owner, row))
        yield from sorted(rounds.items())

"""The one loop. Everything else wraps it."""

import itertools
import math
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Self

from oddsmith.base import checks as check
from oddsmith.config import EngineArgs
from oddsmith.decoding.continuation import Continuation, RequestSpec
from oddsmith.decoding.step import advance
from oddsmith.engine.blocks import BlockPool, root_key
from oddsmith.engine.prompt_scores import score_prompts
from oddsmith.engine.request import Request
from oddsmith.engine.runner import Runner
from oddsmith.engine.scheduler import Plan, Scheduler, Sequence, Work
from oddsmith.engine.setup import Setup
from oddsmith.errors import InvalidRequestError
from oddsmith.frontend.admission import Admission
from oddsmith.frontend.prompts import Prompt
from oddsmith.logprobs import Floats
from oddsmith.outputs import EngineStats, RequestOutput
from oddsmith.sampling_params import SamplingParams
from oddsmith.text.tokenizer import Tokenizer

# Up to about this many rows, a step takes as long as reading the weights does, so guesses ride nearly free.
_ROWS_FOR_GUESSING = 12


class LLMEngine:
    """Add requests, then call `step` until none is unfinished. For one thread at a time.

    Takes a model and the keywords of `EngineArgs`.
    """

    def __init__(self, model: Any, **options: Any) -> None:
        self._setup = setup = Setup(EngineArgs(model, **options))
        self._admission = Admission(setup)
        self._runner = Runner(setup.ops, setup.model, setup.source.load(setup.ops), setup.num_blocks)
        self._requests: dict[str, Request] = {}
        self._arrivals = itertools.count()
        self._restart()
        self._interrupted = False

    @classmethod
    def from_engine_args(cls, engine_args: EngineArgs) -> Self:
        return cls(**vars(engine_args))

    @property
    def max_model_len(self) -> int:
        return self._setup.max_model_len

    def get_tokenizer(self) -> Tokenizer:
        return self._setup.tokenizer

    def get_default_sampling_params(self) -> SamplingParams:
        """What the model's generation config asks for."""
        return SamplingParams(**self._setup.sampling_defaults)

    def add_request(
        self,
        request_id: str,
        prompt: Prompt,
        params: SamplingParams,
        arrival_time: float | None = None,
        lora_request: None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        priority: int = 0,
    ) -> str:
        """Queues a request, or raises `InvalidRequestError` and changes nothing. Lower priorities go first."""
        check.absent(lora_request=lora_request)
        spec = self._admission.admit(prompt, params, tokenization_kwargs)
        self._submit(check.text("request_id", request_id), spec, priority, arrival_time)
        return request_id

    def abort_request(self, request_ids: str | Iterable[str]) -> None:
        """Drops requests, with no further output. An id that is not running is passed over."""
        with self._changing():
            for request_id in [request_ids] if isinstance(request_ids, str) else request_ids:
                if request := self._requests.pop(request_id, None):
                    self._remove_sequences(request)

    def has_unfinished_requests(self) -> bool:
        return bool(self._requests)

    def get_num_unfinished_requests(self) -> int:
        return len(self._requests)

    def reset_prefix_cache(self) -> bool:
        """Forgets every cached prefix, unless requests are running. Says whether it did."""
        if not self._requests:
            with self._changing():
                self._restart()
        return not self._requests

    def get_stats(self) -> EngineStats:
        with self._changing():
            scheduler, pool = self._scheduler, self._scheduler.pool
            running = len({self._owners[sequence][0] for sequence in scheduler.running})
            return EngineStats(
                running, len(self._requests) - running, pool.capacity, pool.held, pool.touched, scheduler.preemptions
            )

    def step(self) -> list[RequestOutput]:
        """Computes one batch, and returns the outputs that it brought about."""
        with self._changing():
            plan = self._scheduler.schedule()
            self._add_drafts(plan)
            self._runner.run(plan, self._scheduler.pool.touched)
            self._scheduler.commit(plan)
            furthest = self._note_progress(plan)
            score_prompts(self._runner, self._setup.vocabulary, furthest)
            self._decode([work for work in plan.work if not work.sequence.gap])
            outputs = {request: output for request in furthest if (output := request.output())}
            for request in furthest:
                if request.search.finished:
                    self._remove_sequences(request)
            # Last of all, so that an interrupted step still owes its outputs.
            for request, output in outputs.items():
                request.mark_sent()
                if output.finished:
                    del self._requests[request.id]
        return list(outputs.values())

    def _note_progress(self, plan: Plan) -> dict[Request, Sequence]:
        """The requests in a plan, each with the sequence of it that has come furthest."""
        furthest: dict[Request, Sequence] = {}
        for sequence, start, _, _ in plan.work:
            request, _ = self._owners[sequence]
            if request.metrics.first_scheduled_time is None:
                request.metrics.first_scheduled_time, request.num_cached_tokens = time.time(), start
            if sequence.computed > furthest.setdefault(request, sequence).computed:
                furthest[request] = sequence
        return furthest

    def _add_drafts(self, plan: Plan) -> None:
        most = self._setup.args.num_speculative_tokens
        spare = max(_ROWS_FOR_GUESSING, most + 1) - sum(work.length for work in plan.work)
        for index, (sequence, start, length, _) in enumerate(plan.work if most and spare > 0 else ()):
            request, continuation = self._owners[sequence]
            if not length or start + length < len(sequence.token_ids):
                continue
            draft = request.search.draft(continuation, sequence.token_ids, min(most, spare, plan.budget))
            if draft and max(draft) < self._setup.model.vocab_size:  # A tokenizer can know more than its model.
                self._scheduler.add_draft(plan, index, draft)
                spare -= len(draft)

    def _decode(self, computed: list[Work]) -> None:
        """Chooses a token for each sequence, and goes on choosing for as long as its draft proves right."""
        due: list[tuple[Work, int]] = []
        slots: list[int] = []
        for work in computed:
            (request, _), last = self._owners[work.sequence], work.sequence.computed - 1
            request.search.finished |= request.spec.max_tokens == 0
            if not request.search.finished:
                request.metrics.first_token_time = request.metrics.first_token_time or time.time()
                due += [(work, accepted) for accepted in range(len(work.draft) + 1)]
                slots += self._runner.slots(work.sequence.blocks, last, last + len(work.draft) + 1)
        remaining = iter(due)
        for logits in self._runner.logits(slots):
            rounds: dict[int, list[tuple[Work, Floats]]] = {}
            for row, (work, accepted) in zip(logits, remaining, strict=False):
                rounds.setdefault(accepted, []).append((work, row))
            for accepted in sorted(rounds):
                rows = [(self._owners[w.sequence], row) for w, row in rounds[accepted] if self._reaches(w, accepted)]
                for move in advance(self._setup.vocabulary, [(r.search, one, row) for (r, one), row in rows]):
                    self._branch(*move)
        for work in computed:
            if work.draft:
                self._scheduler.drop_draft(work.sequence)

    def _reaches(self, work: Work, accepted: int) -> bool:
        """Whether a sequence has chosen just so many tokens of its draft. They then count as computed."""
        sequence, end = work.sequence, work.start + work.length
        if not accepted:
            return True
        if sequence not in self._owners or self._owners[sequence][0].search.finished:
            return False
        if agrees := tuple(sequence.token_ids[end:]) == work.draft[:accepted]:
            self._scheduler.mark_computed(sequence, end + accepted)
        return agrees

    def _branch(self, parent: Continuation, successors: list[Continuation]) -> None:
        sequence = self._sequences[parent.spec].pop(parent)
        request, _ = self._owners.pop(sequence)
        branches = self._scheduler.branch(sequence, [successor.token_ids[-1] for successor in successors])
        for successor, branch in zip(successors, branches, strict=True):
            self._bind(request, successor, branch)

    def _bind(self, request: Request, continuation: Continuation, sequence: Sequence) -> None:
        self._sequences.setdefault(request.spec, {})[continuation] = sequence
        self._owners[sequence] = request, continuation

    def _submit(self, request_id: str, spec: RequestSpec, priority: int = 0, arrival_time: float | None = None) -> None:
        if request_id in self._requests:
            raise InvalidRequestError(
                f"request_id {check.shown(request_id)} is in use. Give each its own.", "request_id"
            )
        rank = (check.priority(priority), next(self._arrivals))
        request = Request(request_id, spec, rank, self._setup.tokenizer.token_bytes, arrival_time or time.time())
        with self._changing():
            self._requests[request_id] = request
            self._enqueue(request)

    def _enqueue(self, request: Request) -> None:
        spec = request.spec
        root, cacheable = root_key(spec.cache_salt), math.inf
        if spec.params.skip_reading_prefix_cache or not self._setup.args.enable_prefix_caching:
            root, cacheable = f"request {request.rank[1]}".encode(), 0  # Its own samples still share.
        elif spec.params.use_beam_search:
            cacheable = len(spec.prompt_ids)  # Dead beams would flush the cache.
        for continuation in request.search.first:
            self._bind(request, continuation, self._scheduler.add(spec.prompt_ids, request.rank, root, cacheable))

    def _remove_sequences(self, request: Request) -> None:
        for sequence in self._sequences.pop(request.spec, {}).values():
            del self._owners[sequence]
            self._scheduler.remove(sequence)

    @contextmanager
    def _changing(self) -> Iterator[None]:
        """Ctrl-C can strike between any two lines. If it left a change half made, the next one starts afresh."""
        if self._interrupted:
            self._restart()
        self._interrupted = True
        yield
        self._interrupted = False

    def _restart(self) -> None:
        setup = self._setup
        pool = BlockPool(setup.num_blocks, setup.ops.block_size)
        self._scheduler = Scheduler(pool, setup.args.max_num_seqs, setup.args.max_num_batched_tokens)
        self._sequences: dict[RequestSpec, dict[Continuation, Sequence]] = {}
        self._owners: dict[Sequence, tuple[Request, Continuation]] = {}
        for request in self._requests.values():
            request.restart()
            self._enqueue(request)

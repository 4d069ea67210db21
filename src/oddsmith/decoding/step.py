"""Decoding's part of a step: apply the rules, choose tokens, record their probabilities."""

import math
from collections import defaultdict
from collections.abc import Iterable

from oddsmith.backends.native.sampler import Vocabulary
from oddsmith.decoding.beam import BeamSearch
from oddsmith.decoding.continuation import Continuation, RequestSpec
from oddsmith.decoding.report import NOT_FINITE, Report
from oddsmith.decoding.rules import apply_rules
from oddsmith.decoding.sampling import Sampling
from oddsmith.decoding.search import Choices, Move, Row, Search
from oddsmith.logprobs import Floats

_RAW_LOGPROB = Report()


def start_search(spec: RequestSpec) -> Search:
    return BeamSearch(spec) if spec.params.use_beam_search else Sampling(spec)


def advance(vocabulary: Vocabulary, logits: Iterable[tuple[Search, Continuation, Floats]]) -> list[Move]:
    by_kind: dict[type[Search], list[tuple[Search, Row]]] = defaultdict(list)
    for search, continuation, raw in logits:
        spec, processed = search.spec, raw
        if spec.rules or (spec.report and spec.report.processed):
            processed = raw.copy()
            with search.contained():
                apply_rules(spec.rules, processed, continuation)
        if not search.finished:
            by_kind[type(search)].append((search, Row(continuation, raw, processed)))
    choices = Choices()
    for kind, rows in by_kind.items():
        kind.choose(vocabulary, rows, choices)
    _record(vocabulary, choices.chosen)
    return choices.moves


def _record(vocabulary: Vocabulary, chosen: list[tuple[Search, Row]]) -> None:
    """Adds each new token's probabilities to its continuation, with one kernel call for each kind of report."""
    wanted: dict[Report, list[tuple[Search, Row, bool, bool]]] = defaultdict(list)
    for search, row in chosen:
        spec = search.spec
        if spec.report:
            wanted[spec.report].append((search, row, True, not spec.ranked))
        if spec.ranked and not spec.params.use_beam_search:  # A beam has its raw logprob from its offer.
            wanted[_RAW_LOGPROB].append((search, row, False, True))
    for report, entries in wanted.items():
        rows = [row.processed if report.processed else row.raw for _, row, _, _ in entries]
        tokens = [row.continuation.token_ids[-1] for _, row, _, _ in entries]
        summary = vocabulary.summarize(rows, tokens, report.top)
        arrays = report.arrays(summary, tokens, rows)
        for i, (search, row, reported, summed) in enumerate(entries):
            if math.isnan(summary.log_totals[i]):
                search.fail(NOT_FINITE)
            if reported:
                row.continuation.logprobs.append(arrays[i : i + 1])
            if summed:
                row.continuation.cumulative_logprob += float(arrays.chosen[i])

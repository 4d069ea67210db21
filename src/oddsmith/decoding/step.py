"""Decoding's part of a step: apply the controls, choose tokens, record their probabilities."""

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from oddsmith.backends.sampler import Edits, Logits, Sampler
from oddsmith.decoding.beam import BeamSearch
from oddsmith.decoding.continuation import Continuation, Controls
from oddsmith.decoding.report import NOT_FINITE, Report
from oddsmith.decoding.request import Request
from oddsmith.decoding.sampling import Sampling
from oddsmith.decoding.search import Choices, Move, NextLogits, Search

_RAW_LOGPROB = Report()


class Due(NamedTuple):
    """A continuation that is ready for its next token."""

    search: Search
    continuation: Continuation
    logits: Logits


def start_search(request: Request, controls: Controls) -> Search:
    kind = BeamSearch if request.params.use_beam_search else Sampling
    return kind(request, controls)


def advance(sampler: Sampler, due: list[Due]) -> list[Move]:
    processed = _apply_rules(sampler, due)
    by_kind: dict[type[Search], list[tuple[Search, NextLogits]]] = defaultdict(list)
    for index, (search, continuation, raw) in enumerate(due):
        if search.controls.processors and not search.finished:
            with search.contained():
                _apply_processors(sampler, continuation, processed[index])
        if not search.finished:
            by_kind[type(search)].append((search, NextLogits(continuation, raw, processed.get(index, raw))))
    choices = Choices()
    for kind, rows in by_kind.items():
        kind.choose(sampler, rows, choices)
    _record(sampler, choices.chosen)
    return choices.moves


def _apply_rules(sampler: Sampler, due: list[Due]) -> dict[int, Logits]:
    """An edited copy of each row that something will change, by its index."""
    edits: dict[int, Edits] = {}
    for index, (search, continuation, _) in enumerate(due):
        if search.controls.rules or search.controls.processors or search.request.keeps_filters:
            with search.contained():
                edits[index] = continuation.edits()
    if not edits:
        return {}
    return dict(zip(edits, sampler.edited([due[index].logits for index in edits], list(edits.values())), strict=True))


def _apply_processors(sampler: Sampler, continuation: Continuation, logits: Logits) -> None:
    (on_host,) = sampler.to_host([logits])
    for process in continuation.controls.processors:
        process(on_host, continuation)
    sampler.overwrite(logits, on_host)


class _Wanted(NamedTuple):
    search: Search
    row: NextLogits
    is_reported: bool
    is_summed: bool


def _wanted_by_report(chosen: Iterable[tuple[Search, NextLogits]]) -> dict[Report, list[_Wanted]]:
    wanted: dict[Report, list[_Wanted]] = defaultdict(list)
    for search, row in chosen:
        request = search.request
        if request.report:
            wanted[request.report].append(_Wanted(search, row, is_reported=True, is_summed=not request.ranked))
        if request.ranked and not request.params.use_beam_search:  # A beam has its raw logprob from its offer.
            wanted[_RAW_LOGPROB].append(_Wanted(search, row, is_reported=False, is_summed=True))
    return wanted


def _record(sampler: Sampler, chosen: list[tuple[Search, NextLogits]]) -> None:
    """Adds each new token's probabilities to its continuation, with one kernel call for each kind of report."""
    for report, entries in _wanted_by_report(chosen).items():
        rows = [entry.row.processed if report.processed else entry.row.raw for entry in entries]
        tokens = [entry.row.continuation.token_ids[-1] for entry in entries]
        summary = sampler.summarize(rows, tokens, report.top)
        arrays = report.arrays(sampler, summary, tokens, rows)
        for index, (search, row, is_reported, is_summed) in enumerate(entries):
            if math.isnan(summary.log_totals[index]):
                search.fail(NOT_FINITE)
            if is_reported:
                row.continuation.logprobs.append(arrays[index : index + 1])
            if is_summed:
                row.continuation.cumulative_logprob += float(arrays.chosen[index])

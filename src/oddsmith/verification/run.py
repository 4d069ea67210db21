"""Runs the checks of a file's rows, and comes to a verdict."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pydantic
from tqdm import tqdm

from oddsmith.base import checks as check
from oddsmith.config import EngineArgs, NameOrPath
from oddsmith.data.ordered_runner import OrderedRunner
from oddsmith.decoding.request import Request
from oddsmith.errors import GenerationError, InvalidRequestError, first_line
from oddsmith.frontend.local import LocalEngine
from oddsmith.outputs import RequestOutput
from oddsmith.protocol.errors import invalid_body
from oddsmith.verification import precision
from oddsmith.verification.checks import MODES, Check, ClaimedRow, Measured, Repeated
from oddsmith.verification.job_rows import JobRows, is_job_output
from oddsmith.verification.report import Measurement, Repetition, Verification
from oddsmith.verification.responses import SavedResponses

_MOST_NOTES = 10
_Admitted = tuple[str, Check | Exception | None]


def verify(
    model: NameOrPath,
    file: str | os.PathLike[str],
    *,
    requests: str | os.PathLike[str] | None = None,
    mode: str = "auto",
    max_error: float | None = None,
    use_tqdm: bool = True,
    **options: Any,
) -> Verification:
    """Checks a batch job's output, or saved OpenAI responses, against a model. Takes `EngineArgs`' keywords too."""
    check.one_of("mode", mode, MODES)
    check.require("seed" not in options, "seed", "The seeds come from the file. Leave out seed.")
    check.require(max_error is None or mode != "exact", "max_error", "max_error has no meaning when mode is exact.")
    limit = precision.DEFAULT_MAX_ERROR if max_error is None else check.number("max_error", max_error, 0)
    source = _open(Path(file), None if requests is None else Path(requests), mode)
    engine = LocalEngine(EngineArgs(model, **{"max_logprobs": -1, **source.engine_options(), **options}))

    findings = _Findings()
    judged = OrderedRunner[_Admitted](engine).run(_admitted(source.rows(engine)))
    for (place, admitted), outputs in tqdm(judged, "Verifying", unit=" rows", leave=False, disable=not use_tqdm):
        findings.add(place, admitted, outputs)
    return findings.conclusion(Path(file), engine.fingerprint.text, limit)


def _open(path: Path, requests: Path | None, mode: str) -> JobRows | SavedResponses:
    check.require(path.exists(), "file", f"There is no file {path}.")
    if not is_job_output(path):
        return SavedResponses(path, requests, mode)
    check.require(requests is None, "requests", f"{path} is a batch job's output, which has its own requests.")
    return JobRows(path, mode)


def _admitted(rows: Iterator[ClaimedRow]) -> Iterator[tuple[_Admitted, list[Request]]]:
    for row in rows:
        try:
            admitted = row.check()
        except Exception as error:  # A row can hold anything, and the others are still worth checking.
            yield (row.place, error), []
        else:
            yield (row.place, admitted), admitted.requests if admitted else []


def _judge(admitted: Check | Exception, outputs: list[RequestOutput]) -> Repeated | Measured:
    if isinstance(admitted, Exception):
        raise admitted
    if error := next((output.error for output in outputs if output.error), None):
        raise GenerationError(f"Its request fails here: {error}")
    return admitted.judge(outputs)


def _rows(count: int) -> str:
    return "1 row" if count == 1 else f"{count:,} rows"


class _Findings:
    def __init__(self) -> None:
        self._exact, self._errors = Repetition(), precision.ErrorTally()
        self._failed = self._unchecked = 0
        self._first_unchecked: str | None = None
        self._notes: dict[str, None] = {}

    def add(self, place: str, admitted: Check | Exception | None, outputs: list[RequestOutput]) -> None:
        if admitted is None:
            self._failed += 1
            return
        if isinstance(admitted, Check) and len(self._notes) < _MOST_NOTES:
            self._notes |= dict.fromkeys(admitted.notes)
        try:
            finding = _judge(admitted, outputs)
        except Exception as error:
            reason = invalid_body(error.errors()) if isinstance(error, pydantic.ValidationError) else error
            self._unchecked += 1
            self._first_unchecked = self._first_unchecked or f"{place}: {first_line(reason)}"
            return
        if isinstance(finding, Measured):
            self._errors.add(place, finding)
        else:
            self._add_repeated(finding)

    def _add_repeated(self, finding: Repeated) -> None:
        exact = self._exact
        exact.rows += 1
        exact.tokens += finding.tokens
        if finding.has_logprobs:
            exact.rows_with_logprobs += 1
        if finding.difference:
            exact.differing_rows += 1
            exact.first_difference = exact.first_difference or finding.difference

    def conclusion(self, path: Path, fingerprint: str, max_error: float) -> Verification:
        exact, measured = self._exact, self._errors.measurement()
        if not (exact.rows or measured or self._unchecked):
            raise InvalidRequestError(f"{path} has no output to verify: it is empty, or every row holds an error.")
        is_too_far = measured is not None and measured.scaled_error > max_error
        return Verification(
            passed=not (exact.differing_rows or is_too_far or self._unchecked),
            verdict=" ".join(self._verdicts(measured, max_error)),
            fingerprint=fingerprint,
            exact=exact if exact.rows else None,
            measured=measured,
            failed_rows=self._failed,
            unchecked_rows=self._unchecked,
            first_unchecked=self._first_unchecked,
            notes=[*self._notes, *self._caveats(measured)],
        )

    def _verdicts(self, measured: Measurement | None, max_error: float) -> Iterator[str]:
        exact = self._exact
        if exact.differing_rows:
            yield f"This model gives another result for {exact.differing_rows:,} of {_rows(exact.rows)}."
        elif exact.rows:
            yield f"This model gives the same result, to the bit, for {_rows(exact.rows)}."
        if measured:
            yield f"{_rows(measured.rows)} could only be measured, not repeated."
            yield precision.VERDICTS[measured.resembles]
        if measured and measured.scaled_error > max_error:
            yield f"The scaled error, {measured.scaled_error:.3g}, is above {max_error:g}."
        if self._unchecked:
            yield f"{_rows(self._unchecked)} could not be checked."

    def _caveats(self, measured: Measurement | None) -> Iterator[str]:
        if self._failed:
            yield f"{_rows(self._failed)} had an error and no output."
        if without := self._exact.rows - self._exact.rows_with_logprobs:
            yield f"{_rows(without)} had no logprobs. A model that is only close to this one can give the same tokens."
        if measured and self._errors.doubt < precision.ENOUGH_DOUBT:
            yield "Few of the measured tokens were uncertain, so the verdict is rough. Save more responses."

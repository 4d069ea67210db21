"""What a job shows while it runs, and when it ends."""

import time
from collections.abc import Callable, Iterable
from typing import NamedTuple

from tqdm import tqdm

from oddsmith.data.journal import Counts
from oddsmith.engine.resolve import CACHE_REMEDY
from oddsmith.errors import InvalidRequestError

_ERRORS_SHOWN = 5


class FinishedRows(NamedTuple):
    rows: int
    errors: list[str]
    tokens: int
    payload: bytes


class Progress:
    def __init__(self, before: Counts, total: int, note: Callable[[str], None]) -> None:
        """`before` counts the work of earlier runs."""
        self.counts, self._before, self._total, self._note = before, before, total, note
        self._started = time.monotonic()
        if before.rows:
            note(f"Resuming after {before.rows} of {total} rows.")

    def follow(self, blocks: Iterable[FinishedRows], keep: Callable[[Counts, bytes], None]) -> None:
        try:
            # Rows finish in bursts, so the rate is taken over the whole run.
            with tqdm(total=self._total, initial=self.counts.rows, unit="row", smoothing=0, dynamic_ncols=True) as bar:
                for rows, errors, tokens, payload in blocks:
                    # With more memory the row would not fail, and memory must not decide what the output holds.
                    if shortage := next((error for error in errors if CACHE_REMEDY in error), None):
                        raise InvalidRequestError(f"{shortage} With a larger cache, the same command will resume.")
                    counts, shown = Counts(rows, len(errors), tokens), self.counts.errors - self._before.errors
                    keep(counts, payload)
                    self.counts = self.counts.plus(counts)
                    for error in errors[: max(0, _ERRORS_SHOWN - shown)]:
                        with bar.external_write_mode():
                            self._note(error)
                    bar.set_postfix_str(f"{self.counts.errors} failed", refresh=False)
                    bar.update(rows)
        except KeyboardInterrupt:
            self._note(f"Stopped after {self.counts.rows} of {self._total} rows. The same command will resume.")
            raise

    def sum_up(self, target: object) -> None:
        rows, errors, tokens = self.counts
        seconds = time.monotonic() - self._started
        self._note(
            f"Wrote {rows} rows to {target}: {rows - errors} good, {errors} failed. {tokens} tokens; "
            f"{seconds:.1f} s in this run, {(tokens - self._before.tokens) / seconds:.0f} tokens/s."
        )

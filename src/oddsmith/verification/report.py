"""What `verify` returns. `--json` prints the same fields."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Difference:
    row: str
    """Such as "Line 3"."""
    position: int | None
    """The token's index in its list, from 0. None if the field is not one token's."""
    field: str
    """Such as "logprobs[4].logprob"."""
    claimed: object
    actual: object


@dataclass
class Repetition:
    """Of the rows that must have the same bits."""

    rows: int = 0
    tokens: int = 0
    rows_with_logprobs: int = 0
    differing_rows: int = 0
    first_difference: Difference | None = None


@dataclass(frozen=True)
class Errors:
    """How far the logprobs of a run's own tokens are from the true ones, in nats."""

    largest_error: float
    mean_error: float
    scaled_error: float
    """The sum of the errors over the sum of 1 - p. Unlike the mean, it hardly falls where the text is predictable."""
    top1_agreement: float | None
    """None if no alternatives were listed."""


@dataclass(frozen=True)
class Measurement(Errors):
    """Of the rows that other arithmetic made."""

    rows: int
    tokens: int
    worst: Difference
    resembles: str
    """"float32", "16-bit", "8-bit", "4-bit" or "none"."""
    references: dict[str, Errors]


@dataclass(frozen=True)
class Verification:
    passed: bool
    verdict: str
    fingerprint: str
    """Of the model that did the checking."""
    exact: Repetition | None
    measured: Measurement | None
    failed_rows: int
    """They hold an error and no output, so they claim nothing."""
    unchecked_rows: int
    first_unchecked: str | None
    """Which row, and why."""
    notes: list[str]

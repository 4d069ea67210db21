"""Adds up the errors of claimed logprobs, and says what kind of run has errors of that size."""

from oddsmith.base import portable_math
from oddsmith.verification.checks import Measured
from oddsmith.verification.report import Difference, Errors, Measurement

REFERENCE_MODEL = "SmolLM2-135M-Instruct"
# From the benchmarks' part `verify-references`.
REFERENCES = {
    "bfloat16": Errors(0.25, 0.018, 0.05, 0.990),
    "8-bit (Q8_0)": Errors(0.34, 0.037, 0.097, 0.975),
    "4-bit (Q4_K_M)": Errors(2.2, 0.16, 0.42, 0.906),
}
# The largest scaled error of each kind. docs/verify.md has the runs that lie between these bounds.
BOUNDS = {"float32": 0.001, "16-bit": 0.02, "8-bit": 0.2, "4-bit": 1.5}
VERDICTS = {
    "float32": "The logprobs are this model's, as closely as float32 arithmetic gives them.",
    "16-bit": "The errors are those of this model in 16-bit arithmetic.",
    "8-bit": "The errors are those of this model in bfloat16 or with 8-bit weights, which look alike.",
    "4-bit": "The errors are too large for bfloat16 or 8-bit weights, and are like those of 4-bit weights.",
    "none": "The errors are too large even for 4-bit weights. The model, the prompt or the kind of logprob is another.",
}
DEFAULT_MAX_ERROR = BOUNDS["8-bit"]
ENOUGH_DOUBT = 50
"""Below this sum of 1 - p, chance can move the scaled error across a bound."""
# Rounding a logprob near 0 leaves an error that does not shrink with 1 - p.
_LEAST_DOUBT = 1e-3


class ErrorTally:
    def __init__(self) -> None:
        self.doubt = 0.0
        self._rows = self._tokens = self._with_best = self._same_best = 0
        self._total = self._largest = 0.0
        self._worst: Difference | None = None

    def add(self, place: str, row: Measured) -> None:
        self._rows += 1
        self._tokens += len(row.tokens)
        for output, position, claimed, actual, has_same_best in row.tokens:
            error = abs(claimed - actual)
            self._total += error
            self.doubt += max(_LEAST_DOUBT, 1 - portable_math.exp(actual))
            if self._worst is None or error > self._largest:
                self._largest, self._worst = error, Difference(place, position, f"output {output}", claimed, actual)
            if has_same_best is not None:
                self._with_best += 1
            if has_same_best:
                self._same_best += 1

    def measurement(self) -> Measurement | None:
        if self._worst is None:
            return None
        scaled = self._total / self.doubt
        return Measurement(
            largest_error=self._largest,
            mean_error=self._total / self._tokens,
            scaled_error=scaled,
            top1_agreement=self._same_best / self._with_best if self._with_best else None,
            rows=self._rows,
            tokens=self._tokens,
            worst=self._worst,
            resembles=next((kind for kind, bound in BOUNDS.items() if scaled <= bound), "none"),
            references=dict(REFERENCES),
        )

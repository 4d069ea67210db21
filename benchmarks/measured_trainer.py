"""The trainer of examples/grpo.py, which notes what each step took and gave."""

import runpy
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from timing import timed
from transformers import PrinterCallback
from trl import GRPOTrainer

EXAMPLE = runpy.run_path(str(Path(__file__).parent.parent / "examples/grpo.py"))


class Step(NamedTuple):
    reward: float
    difference: float | None
    """The largest between a rollout's logprob and the one that the loss is made of."""
    generation_seconds: float
    """With Oddsmith, the weight update too."""
    seconds: float


class _Trainer(GRPOTrainer):
    def measure(self, rollout_funcs):
        self._rollout_funcs, self._steps = iter(rollout_funcs), []
        self.remove_callback(PrinterCallback)
        self._started = time.perf_counter()
        self.train()
        return self._steps

    def _generate(self, prompts):
        self.rollout_func = next(self._rollout_funcs)
        self._generation_seconds, result = timed(super()._generate, prompts)
        return result

    def _get_per_token_logps_and_entropies(self, *arguments, **options):
        result = super()._get_per_token_logps_and_entropies(*arguments, **options)
        self._logprobs = result[0].detach()
        return result

    def _compute_loss(self, model, inputs):
        loss, self._difference = super()._compute_loss(model, inputs), None
        if self.rollout_func:
            differences = (self._logprobs - inputs["sampling_per_token_logps"]) * inputs["completion_mask"]
            self._difference = differences.abs().max().item()
        return loss

    def log(self, *arguments):
        super().log(*arguments)
        if (reward := self.state.log_history[-1].get("reward")) is not None:
            seconds = time.perf_counter() - self._started
            self._steps.append(Step(reward, self._difference, self._generation_seconds, seconds))
            self._started += seconds


def train(model, rollout_funcs):
    """One step with each. None stands for TRL's own generation."""
    with tempfile.TemporaryDirectory() as folder:
        config = EXAMPLE["grpo_config"](folder, len(rollout_funcs))
        return _Trainer(model, EXAMPLE["without_e"], config, EXAMPLE["DATASET"]).measure(rollout_funcs)

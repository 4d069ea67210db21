"""The time of a weight update beside a fresh load, and of a GRPO step beside one with TRL's own generation."""

import argparse
import statistics
import sys
import tempfile
import time
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, PrinterCallback
from trl import GRPOTrainer

from oddsmith import LLM
from oddsmith.training import GRPORollouts

sys.path.append(str(Path(__file__).parent.parent / "examples"))
from grpo import new_trainer


def seconds(work):
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def updates(name, rounds=9):
    print("| Weights | Fresh load, s | Update from tensors, s | Ratio | From a folder, s | Ratio |")
    for dtype in (torch.bfloat16, torch.float32):
        with tempfile.TemporaryDirectory() as folder:
            model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
            model.save_pretrained(folder)
            AutoTokenizer.from_pretrained(name).save_pretrained(folder)
            fresh, *updated = time_updates(folder, dict(model.named_parameters()), rounds)
        print(f"| {dtype} | {fresh:.3f} |", *(f"{own:.3f} | {own / fresh:.2f} |" for own in updated))


def time_updates(folder, tensors, rounds):
    llm = LLM(folder)
    ways = [lambda: LLM(folder), lambda: llm.update_weights(tensors), lambda: llm.update_weights(folder)]
    times = [[seconds(way) for way in ways] for _ in range(rounds)]
    return map(statistics.median, zip(*times, strict=True))


class MeasuredTrainer(GRPOTrainer):
    """Notes what each step's generation took, and how far its logprobs lie from those that the loss is made of."""

    def train(self):
        self.generation_seconds, self.differences, self.ends = [], [], [time.perf_counter()]
        self.remove_callback(PrinterCallback)
        super().train()

    def _generate(self, prompts):
        start = time.perf_counter()
        result = super()._generate(prompts)
        self.generation_seconds.append(time.perf_counter() - start)
        return result

    def _get_per_token_logps_and_entropies(self, *arguments, **options):
        result = super()._get_per_token_logps_and_entropies(*arguments, **options)
        self.own_logprobs = result[0].detach()
        return result

    def _compute_loss(self, model, inputs):
        loss = super()._compute_loss(model, inputs)
        if self.rollout_func:
            difference = (self.own_logprobs - inputs["sampling_per_token_logps"]) * inputs["completion_mask"]
            self.differences.append(difference.abs().max().item())
        return loss

    def log(self, *arguments):
        self.ends.append(time.perf_counter())
        super().log(*arguments)


def trained(name, steps, rollout_func):
    with tempfile.TemporaryDirectory() as folder:
        trainer = new_trainer(name, folder, steps, rollout_func, MeasuredTrainer)
        trainer.train()
    return trainer


def rewards(name, steps):
    trainer = trained(name, steps, GRPORollouts(LLM(name)))
    print("| Step | Mean reward | Largest difference of a logprob |")
    for log, difference in zip(trainer.state.log_history, trainer.differences, strict=False):
        print(f"| {log['step']} | {log['reward']:.2f} | {difference:.1e} |")


def step_times(name, steps):
    print("| Rollouts | Generation, s | Whole step, s |")
    for label, rollout_func in [("Oddsmith", GRPORollouts(LLM(name))), ("TRL", None)]:
        trainer = trained(name, steps, rollout_func)
        # The first step also makes the optimiser's state.
        whole = [trainer.ends[step + 1] - trainer.ends[step] for step in range(1, steps)]
        print(f"| {label} | {statistics.median(trainer.generation_seconds[1:]):.2f} | {statistics.median(whole):.2f} |")
        del trainer


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["updates", "rewards", "steps"])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=15)
    args = parser.parse_args()
    if args.part == "updates":
        updates(args.model)
    else:
        (rewards if args.part == "rewards" else step_times)(args.model, args.steps)

"""A weight update beside a fresh load, and TRL's GRPO with Oddsmith's rollouts beside its own."""

import tempfile
from statistics import median

from timing import timed
from workloads import PROSE

from oddsmith import LLM
from oddsmith.training import GRPORollouts

UPDATE_ROUNDS, GRPO_STEPS = 15, 30


def _bits(llm):
    return llm.perplexity(PROSE[:1000], use_tqdm=False)[0].token_logprobs


def _time_updates(name, folder, tensors):
    expected = _bits(LLM(folder))
    for source in (tensors, folder):
        llm = LLM(name)
        assert _bits(llm) != expected
        llm.update_weights(source)
        assert _bits(llm) == expected
    ways = [lambda: LLM(folder), lambda: llm.update_weights(tensors), lambda: llm.update_weights(folder)]
    return [[timed(way)[0] for way in ways] for _ in range(UPDATE_ROUNDS)]


def updates(config, args):
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    print("| Weights | Fresh load, s | Update from tensors, s | Of a fresh load | From a folder, s | Of a fresh load |")
    print("|---|---|---|---|---|---|")
    for dtype in ("bfloat16", "float32"):
        model = AutoModelForCausalLM.from_pretrained(args.model, dtype=dtype).requires_grad_(False)
        for parameter in model.parameters():
            parameter += 1e-3 * torch.randn_like(parameter)
        with tempfile.TemporaryDirectory() as folder:
            model.save_pretrained(folder)
            AutoTokenizer.from_pretrained(args.model).save_pretrained(folder)
            rounds = _time_updates(args.model, folder, dict(model.named_parameters()))
        fresh, *updated = zip(*rounds, strict=True)
        shares = [median(own / load for own, load in zip(times, fresh, strict=True)) for times in updated]
        cells = [f"{median(times):.3f} | {share:.2f} |" for times, share in zip(updated, shares, strict=True)]
        print(f"| {dtype} | {median(fresh):.3f} |", *cells, flush=True)


def rewards(config, args):
    from measured_trainer import train

    steps = train(args.model, [GRPORollouts(LLM(args.model))] * GRPO_STEPS)
    print("| Step | Mean reward | Largest difference of a logprob |\n|---|---|---|")
    for number, step in enumerate(steps, 1):
        print(f"| {number} | {step.reward:.2f} | {step.difference:.1e} |")


def step_times(config, args):
    """The two take turns in one run. Each one's first step is left out, since it also makes state."""
    from measured_trainer import train

    steps = train(args.model, [GRPORollouts(LLM(args.model)), None] * (1 + args.rounds))
    print("| Rollouts | Generation, s | Whole step, s |\n|---|---|---|")
    for name, own in [("Oddsmith", steps[2::2]), ("TRL", steps[3::2])]:
        generation, whole = median(step.generation_seconds for step in own), median(step.seconds for step in own)
        print(f"| {name} | {generation:.2f} | {whole:.2f} |")

"""Teaches a model, with TRL's GRPO, to answer without the letter e. Oddsmith makes the rollouts."""

import argparse
import re
from pathlib import Path

import huggingface_hub.constants
from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer

from oddsmith import LLM
from oddsmith.training import GRPORollouts

huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY = True  # TRL would report each trainer that is made.
QUESTIONS = Path(__file__).with_name("questions.txt").read_text().splitlines()
DATASET = Dataset.from_list([{"prompt": f"Q: {question}\nA:"} for question in QUESTIONS])


def without_e(completions, **_):
    """The share of an answer's words that have no e. A repeated word counts once."""
    answers = [re.findall(r"[a-z]+", text.lower()) for text in completions]
    return [sum("e" not in word for word in set(words)) / max(8, len(words)) for words in answers]


def grpo_config(output, steps):
    return GRPOConfig(
        output_dir=output,
        max_steps=steps,
        per_device_train_batch_size=16,
        num_generations=8,
        max_completion_length=12,
        learning_rate=1e-4,
        lr_scheduler_type="constant",
        model_init_kwargs={"dtype": "float32"},
        bf16=False,
        use_cpu=True,
        activation_checkpointing=False,
        logging_steps=1,
        disable_tqdm=True,
        save_strategy="no",
        report_to="none",
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", help="A folder for the trained model.")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=30)
    args = parser.parse_args()

    rollouts = GRPORollouts(LLM(args.model))
    trainer = GRPOTrainer(args.model, without_e, grpo_config(args.output, args.steps), DATASET, rollout_func=rollouts)
    trainer.train()
    trainer.save_model()
    print("Mean reward at each step:", *(f"{log['reward']:.2f}" for log in trainer.state.log_history[:-1]))

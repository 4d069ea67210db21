"""Finds the family of a config. Each family's file is named after its `model_type`."""

from oddsmith.models.architecture import Architecture
from oddsmith.models.config import ModelConfig
from oddsmith.models.families import gemma2, gemma3, gpt2, llama, mistral, phi3, qwen2, qwen3, qwen3_moe, smollm3

FAMILIES = {
    "gemma2": gemma2.describe,
    "gemma3": gemma3.describe_text_of,
    "gemma3_text": gemma3.describe,
    "gpt2": gpt2.describe,
    "llama": llama.describe,
    "mistral": mistral.describe,
    "phi3": phi3.describe,
    "qwen2": qwen2.describe,
    "qwen3": qwen3.describe,
    "qwen3_moe": qwen3_moe.describe,
    "smollm3": smollm3.describe,
}


def describe(config: ModelConfig) -> Architecture:
    family = FAMILIES.get(str(config.get("model_type"))) or config.refuse("model_type", ", ".join(FAMILIES))
    return family(config)

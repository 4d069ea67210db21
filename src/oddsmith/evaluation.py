"""The public path of the model for lm-evaluation-harness. Importing this registers it there as "oddsmith"."""

from oddsmith.integrations.lm_eval import OddsmithLM

__all__ = ["OddsmithLM"]

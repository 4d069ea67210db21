"""Batch inference, over Ray Data and over files. docs/batch.md and docs/ray.md are the manual."""

from oddsmith.data.config import (
    ChatTemplateStageConfig,
    DetokenizeStageConfig,
    EngineProcessorConfig,
    TokenizerStageConfig,
)
from oddsmith.data.processor import Processor, build_processor
from oddsmith.data.ray_start import start_ray
from oddsmith.data.schema import SCHEMA_VERSION, read_provenance

# The names that ray.data.llm has, or had.
vLLMEngineProcessorConfig = EngineProcessorConfig
build_llm_processor = build_processor

__all__ = [
    "SCHEMA_VERSION",
    "ChatTemplateStageConfig",
    "DetokenizeStageConfig",
    "EngineProcessorConfig",
    "Processor",
    "TokenizerStageConfig",
    "build_llm_processor",
    "build_processor",
    "read_provenance",
    "start_ray",
    "vLLMEngineProcessorConfig",
]

"""Oddsmith: an inference engine for open language models, with exact and repeatable probabilities.

The names here are the public ones. Each is imported when it is first used.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from oddsmith.async_llm import AsyncLLM as AsyncLLM
    from oddsmith.config import AsyncEngineArgs as AsyncEngineArgs
    from oddsmith.config import EngineArgs as EngineArgs
    from oddsmith.errors import *  # noqa: F403
    from oddsmith.frontend.prompts import TextPrompt as TextPrompt
    from oddsmith.frontend.prompts import TokensPrompt as TokensPrompt
    from oddsmith.llm import LLM as LLM
    from oddsmith.llm_engine import LLMEngine as LLMEngine
    from oddsmith.lora.request import LoRARequest as LoRARequest
    from oddsmith.outputs import *  # noqa: F403
    from oddsmith.pooling_params import PoolingParams as PoolingParams
    from oddsmith.sampling_params import *  # noqa: F403
    from oddsmith.verification import Verification as Verification
    from oddsmith.verification import verify as verify

    __version__: str

_NAMES = {
    "async_llm": "AsyncLLM",
    "config": "AsyncEngineArgs EngineArgs",
    "llm_engine": "LLMEngine",
    "frontend.prompts": "TextPrompt TokensPrompt",
    "errors": "EngineDeadError EnginePausedError GenerationError InvalidRequestError ModelLoadError OddsmithError",
    "llm": "LLM",
    "lora.request": "LoRARequest",
    "outputs": "BeamSearchOutput BeamSearchSequence ClassificationOutput CompletionOutput EmbeddingOutput "
    "EmbeddingRequestOutput EngineStats FlatLogprobs LoglikelihoodOutput Logprob LogprobArrays Logprobs "
    "PerplexityOutput RequestMetrics RequestOutput SamplingMask Surprisal",
    "pooling_params": "PoolingParams",
    "sampling_params": "BeamSearchParams GuidedDecodingParams LogitsProcessor RequestOutputKind SamplingParams "
    "StructuredOutputsParams",
    "verification": "Verification verify",
}
_MODULES = {name: module for module, names in _NAMES.items() for name in names.split()}

if not TYPE_CHECKING:
    __all__ = sorted(_MODULES)

    def __getattr__(name: str) -> Any:
        if name == "__version__":
            return importlib.import_module("importlib.metadata").version(__name__)
        if name in _MODULES:
            return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
        if name in _NAMES:
            return importlib.import_module(f"{__name__}.{name}")
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]

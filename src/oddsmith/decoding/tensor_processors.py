"""Calls a logits processor with the kind of array that it was written for."""

import importlib.util
import inspect
from collections.abc import Callable

from oddsmith.base.arrays import Floats
from oddsmith.errors import first_line
from oddsmith.sampling_params import LogitsProcessor, takes_prompt

Call = Callable[[list[int], list[int], Floats], object]
"""Takes the prompt's ids, the output's, and logits that it leaves as they are."""


def _annotated_as_tensors(processor: LogitsProcessor) -> list[bool]:
    """For each parameter without a default."""
    try:
        parameters = inspect.signature(processor).parameters.values()
    except ValueError:  # A built-in need not have a signature.
        return []
    required = [one for one in parameters if one.default is one.empty and one.kind <= one.POSITIONAL_OR_KEYWORD]
    return ["Tensor" in str(one.annotation) for one in required]


def _is_from_transformers(processor: LogitsProcessor) -> bool:
    return any(kind.__module__.startswith("transformers.") for kind in type(processor).__mro__)


def _as_array(returned: object) -> object:
    import torch

    return returned.detach().float().cpu().numpy() if isinstance(returned, torch.Tensor) else returned


class _Calls:
    """Each hands over copies, since a processor may change or keep what it is given."""

    def __init__(self, processor: LogitsProcessor) -> None:
        self._processor, self._takes_prompt = processor, takes_prompt(processor)

    def _with(self, prompt: list[int], output: list[int], logits: object) -> object:
        if self._takes_prompt:
            return self._processor(prompt[:], output[:], logits)
        return self._processor(output[:], logits)

    def with_array(self, prompt: list[int], output: list[int], logits: Floats) -> object:
        return self._with(prompt, output, logits.copy())

    def with_tensor(self, prompt: list[int], output: list[int], logits: Floats) -> object:
        import torch

        return _as_array(self._with(prompt, output, torch.tensor(logits)))

    def with_batch(self, prompt: list[int], output: list[int], logits: Floats) -> object:
        """As Transformers does."""
        import torch

        returned = self._processor(torch.tensor([prompt + output]), torch.tensor(logits)[None])
        return _as_array(returned.squeeze(0) if isinstance(returned, torch.Tensor) else returned)

    def with_either(self, prompt: list[int], output: list[int], logits: Floats) -> object:
        """Nothing is remembered between calls, or a result could depend on their order."""
        try:
            return self.with_array(prompt, output, logits)
        except (AttributeError, TypeError) as refusal:
            try:
                return self.with_tensor(prompt, output, logits)
            except Exception as error:
                if first_line(error) == first_line(refusal):
                    raise
                raise type(refusal)(f"{first_line(refusal)} (and given a tensor: {first_line(error)})") from error


def caller_of(processor: LogitsProcessor) -> Call:
    calls = _Calls(processor)
    if importlib.util.find_spec("torch") is None:
        return calls.with_array
    tensors = _annotated_as_tensors(processor)
    if _is_from_transformers(processor) or tensors == [True, True]:
        return calls.with_batch
    return calls.with_tensor if any(tensors[-1:]) else calls.with_either

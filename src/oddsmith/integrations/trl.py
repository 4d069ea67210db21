"""Rollouts for TRL's `GRPOTrainer`. It reads only the trainer that it is handed, and so imports nothing of TRL's."""

import hashlib
import itertools
from collections.abc import Generator, Sequence
from contextlib import closing
from typing import Any, TypeAlias

from oddsmith.base import checks as check
from oddsmith.base.json_data import JsonObject, without_nulls
from oddsmith.base.options import declared
from oddsmith.errors import GenerationError
from oddsmith.llm import LLM
from oddsmith.sampling_params import SamplingParams

_Trainer: TypeAlias = Any
_FROM_THE_TRAINER = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")
_FIXED = ("n", "best_of", "seed", "logprobs", "logprob_token_ids", "use_beam_search")


class GRPORollouts:
    """A `rollout_func`. Each call copies the trainer's weights into `llm`, and samples as its config says."""

    def __init__(self, llm: LLM, **sampling: Any) -> None:
        """`sampling` has further fields of `SamplingParams`, such as `stop` or `structured_outputs`."""
        if not isinstance(llm, LLM):
            check.refuse("llm", llm, "an oddsmith.LLM")
        self._llm, self._sampling = llm, _checked("GRPORollouts", sampling)
        self._step, self._calls_in_step = -1, 0

    def __call__(self, prompts: Sequence[object], trainer: _Trainer) -> dict[str, list[Any]]:
        """The trainer has repeated each prompt, once for each completion that it wants."""
        check.require(
            not trainer.tools, "tools", "GRPORollouts samples one turn, so it cannot go with tools or environments."
        )
        with closing(_parameters(trainer.accelerator.unwrap_model(trainer.model))) as parameters:
            self._llm.update_weights(parameters)
        fields, seed = self._fields(trainer), self._seed(trainer)
        distinct, params = [], []
        for prompt, copies in itertools.groupby(prompts):
            distinct.append(_token_ids(trainer, prompt))
            params.append(SamplingParams(n=len(list(copies)), seed=seed, **fields))
            seed += params[-1].n  # Sample i of a request has its seed plus i.
        outputs = self._llm.generate(distinct, params, use_tqdm=False)
        rollouts: dict[str, list[Any]] = {"prompt_ids": [], "completion_ids": [], "logprobs": []}
        for output in outputs:
            if output.error:
                raise GenerationError(f"A rollout failed. {output.error}")
            for sample in output.outputs:
                assert sample.logprobs is not None
                rollouts["prompt_ids"].append(list(output.prompt_token_ids))
                rollouts["completion_ids"].append(sample.token_ids)
                rollouts["logprobs"].append(sample.logprobs.arrays.chosen.tolist())
        return rollouts

    def _fields(self, trainer: _Trainer) -> JsonObject:
        config = trainer.args
        fields = without_nulls({name: getattr(config, name) for name in _FROM_THE_TRAINER})
        fields |= {"max_tokens": config.max_completion_length, "logprobs": 0, "logprobs_mode": "processed_logprobs"}
        fields |= _checked("generation_kwargs", config.generation_kwargs or {}) | self._sampling
        if not fields.get("ignore_eos"):  # The trainer may know of more than the checkpoint does.
            fields["stop_token_ids"] = [*trainer.eos_token_ids, *(fields.get("stop_token_ids") or ())]
        return fields

    def _seed(self, trainer: _Trainer) -> int:
        """It follows from the place in the run, so a run repeats, resumed or not."""
        step = trainer.state.global_step
        self._calls_in_step = self._calls_in_step + 1 if step == self._step else 0
        self._step = step
        place = f"{trainer.args.seed} {trainer.accelerator.process_index} {step} {self._calls_in_step}"
        return int.from_bytes(hashlib.blake2b(place.encode(), digest_size=7).digest(), "little")


def _checked(where: str, fields: JsonObject) -> JsonObject:
    for name in fields:
        if name in _FIXED or name not in declared(SamplingParams):
            check.refuse(where, name, f"fields of SamplingParams, other than {', '.join(_FIXED)}")
    return fields


def _token_ids(trainer: _Trainer, prompt: object) -> list[int]:
    """By the trainer's own tokenizer and template."""
    if isinstance(prompt, str):
        return list(trainer.processing_class(text=[prompt])["input_ids"][0])
    encoded = trainer.processing_class.apply_chat_template(
        [prompt],
        chat_template=trainer.chat_template,
        add_generation_prompt=True,
        tokenize=True,
        return_dict=True,
        **trainer.chat_template_kwargs,
    )
    check.require("pixel_values" not in encoded, "prompts", "A prompt has an image, and Oddsmith reads only text.")
    return list(encoded["input_ids"][0])


def _parameters(model: Any) -> Generator[tuple[str, Any], None, None]:
    """A PEFT model's adapter is merged in for as long as they are read."""
    if not hasattr(model, "get_base_model"):
        yield from model.named_parameters()
        return
    model.merge_adapter()
    try:
        for name, parameter in model.get_base_model().named_parameters():
            if model.prefix not in name and ".original_module." not in name:
                unwrapped = name.replace(f".modules_to_save.{model.active_adapter}.", ".")
                yield unwrapped.replace(".base_layer.", "."), parameter
    finally:
        model.unmerge_adapter()

"""The settings of a batch job, under ray.data.llm's names."""

import logging
from typing import Literal, Self

from pydantic import BaseModel, ConfigDict, PositiveInt, field_validator, model_validator

from oddsmith.backends.choice import needs_native
from oddsmith.base import checks as check
from oddsmith.base.json_data import JsonObject
from oddsmith.base.options import changed
from oddsmith.config import EngineArgs, check_option_names

Task = Literal["generate", "score", "classify", "surprisal", "embed"]
_log = logging.getLogger("oddsmith")


def warn_not_a_stage(name: str) -> None:
    _log.warning("%s has no effect: each row is prepared and finished inside the engine's actor.", name)


class _Config(BaseModel):
    model_config = ConfigDict(extra="forbid", protected_namespaces=(), hide_input_in_errors=True)


class _StageConfig(_Config):
    enabled: bool = True
    model_source: str | None = None
    batch_size: int | None = None
    concurrency: int | tuple[int, int] | None = None
    runtime_env: JsonObject | None = None
    num_cpus: float | None = None
    memory: float | None = None

    @model_validator(mode="before")
    @classmethod
    def _from_flag(cls, given: object) -> object:
        return {"enabled": given} if isinstance(given, bool) else given


class ChatTemplateStageConfig(_StageConfig):
    chat_template: str | None = None
    chat_template_kwargs: JsonObject | None = None


class TokenizerStageConfig(_StageConfig):
    pass


class DetokenizeStageConfig(_StageConfig):
    pass


_STAGES = {
    "chat_template_stage": "apply_chat_template",
    "tokenize_stage": "tokenize",
    "detokenize_stage": "detokenize",
}
"""Each with the flag that older versions of Ray had for it."""
_MULTIMODAL = ("prepare_multimodal_stage", "has_image")


class EngineProcessorConfig(_Config):
    """docs/ray.md explains each field."""

    model_source: str
    engine_kwargs: JsonObject = {}
    task_type: Task = "generate"
    should_continue_on_error: bool = False
    id_column: str | None = None
    output_types: JsonObject = {}

    batch_size: PositiveInt = 32
    concurrency: PositiveInt | tuple[PositiveInt, PositiveInt] = 1
    max_concurrent_batches: PositiveInt = 8
    max_tasks_in_flight_per_actor: PositiveInt | None = None
    max_pending_requests: PositiveInt | None = None
    log_engine_metrics: bool = True
    accelerator_type: str | None = None
    runtime_env: JsonObject | None = None

    chat_template_stage: ChatTemplateStageConfig = ChatTemplateStageConfig()
    tokenize_stage: TokenizerStageConfig = TokenizerStageConfig()
    detokenize_stage: DetokenizeStageConfig = DetokenizeStageConfig()

    @model_validator(mode="before")
    @classmethod
    def _from_ray_fields(cls, given: JsonObject) -> JsonObject:
        fields = dict(given)
        check.absent(
            **{name: fields.pop(name, None) for name in ("placement_group_config", "dynamic_lora_loading_path")}
        )
        for name in _MULTIMODAL:
            stage = fields.pop(name, False)
            if stage.get("enabled", True) if isinstance(stage, dict) else stage:
                check.refuse(name, stage, "False, since Oddsmith reads only text")
        if (template := fields.pop("chat_template", None)) and "chat_template_stage" not in fields:
            fields["chat_template_stage"] = {
                "enabled": fields.pop("apply_chat_template", True),
                "chat_template": template,
            }
        elif template:
            check.refuse("chat_template", template, "left out when chat_template_stage is given")
        for stage, flag in _STAGES.items():
            if flag in fields and stage not in fields:
                fields[stage] = fields.pop(flag)
        return fields

    @field_validator("concurrency")
    @classmethod
    def _in_order(cls, actors: int | tuple[int, int]) -> int | tuple[int, int]:
        if isinstance(actors, tuple) and actors[0] > actors[1]:
            check.refuse("concurrency", actors, "a number of actors, or (fewest, most)")
        return actors

    @model_validator(mode="after")
    def _check_engine_and_stages(self) -> Self:
        for name in _STAGES:
            stage: _StageConfig = getattr(self, name)
            if stage.model_source not in (None, self.model_source, self.engine_kwargs.get("tokenizer")):
                check.refuse(f"{name}.model_source", stage.model_source, 'the model, or engine_kwargs["tokenizer"]')
            for option in ("batch_size", "concurrency", "runtime_env", "num_cpus", "memory"):
                if getattr(stage, option) is not None:
                    warn_not_a_stage(f"{name}.{option}")
        check_option_names("engine_kwargs", self.engine_kwargs)
        # Checked here, where the user sees it, and not first in an actor.
        args = EngineArgs(self.model_source, **self.engine_kwargs)
        if args.return_sampling_mask:
            check.refuse("return_sampling_mask", True, "left out in a job, which has no column for it")
        if self.accelerator_type and (args.device == "cpu" or needs_native(args)):
            allowed = 'None where device="cpu", backend="native" or 8-bit arithmetic keeps the model on the CPU'
            check.refuse("accelerator_type", self.accelerator_type, allowed)
        # A job uses no generation config unasked, so "auto" is no default here.
        asked = {"generation_config": args.generation_config} if self.engine_kwargs.get("generation_config") else {}
        self.engine_kwargs = changed(args) | asked
        return self

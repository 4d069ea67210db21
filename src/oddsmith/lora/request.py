"""How a request names its adapter."""

import os
from dataclasses import dataclass, field

from oddsmith.base import checks as check
from oddsmith.base.options import NAME_OR_PATH


@dataclass(frozen=True)
class LoRARequest:
    """An adapter is known by the contents of its files. The name and the id are only the caller's labels."""

    lora_name: str
    lora_int_id: int
    lora_path: str | os.PathLike[str] = field(compare=False)
    """A folder that PEFT saved, or a Hugging Face id."""
    base_model_name: str | None = field(default=None, compare=False)
    load_inplace: bool = field(default=False, compare=False)
    """Reads the adapter anew. A folder whose files have changed always is."""

    def __post_init__(self) -> None:
        check.text("lora_name", self.lora_name)
        check.integer("lora_int_id", self.lora_int_id, 1, 2**63 - 1)
        NAME_OR_PATH.checked("lora_path", self.lora_path)
        check.boolean("load_inplace", self.load_inplace)

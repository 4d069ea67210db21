"""From what a request says of its adapter to the adapter itself."""

import functools
import os
import threading
from pathlib import Path
from typing import NamedTuple, NoReturn

from oddsmith.base import checks as check
from oddsmith.checkpoints.digests import stamp_of
from oddsmith.checkpoints.peft_folder import adapter_files, find_adapter
from oddsmith.config import named_adapters
from oddsmith.engine.resolve import EngineConfig
from oddsmith.errors import InvalidRequestError
from oddsmith.lora.request import LoRARequest
from oddsmith.models.adapter import Adapter


class Chosen(NamedTuple):
    lora_request: LoRARequest
    adapter: Adapter


class AdapterStore:
    """Any thread may use it."""

    def __init__(self, config: EngineConfig) -> None:
        args = config.args
        self._config, self._reading = config, threading.Lock()
        self._folder = functools.cache(lambda name: find_adapter(name, args.download_dir, args.hf_token))
        self._read_once = functools.lru_cache(args.max_cpu_loras)(self._read)
        self._default = self._load(LoRARequest("default", 1, args.lora)) if args.lora else None
        self.named: dict[str, Chosen] = {}
        """Those that a request's `model` can name. They stay as they were read, whatever becomes of their files."""
        for name, path in named_adapters(args).items():
            self.add(name, path)

    @property
    def default_adapter(self) -> Adapter | None:
        return self._default.adapter if self._default else None

    def add(self, name: str, path: str | os.PathLike[str]) -> None:
        self.named = {**self.named, name: self._load(LoRARequest(name, len(self.named) + 1, path))}

    def remove(self, name: str) -> None:
        self.named = {other: chosen for other, chosen in self.named.items() if other != name}

    def choose(self, given: object) -> Chosen | None:
        """For a `LoRARequest`, a name, or None."""
        if given is None:
            return self._default
        check.require(self._config.args.enable_lora, "lora_request", "Adapters need the engine's enable_lora.")
        if isinstance(given, str):
            return self.named.get(given) or self._refuse_name(given)
        if not isinstance(given, LoRARequest):
            check.refuse("lora_request", given, "a LoRARequest, or a name from lora_modules")
        return self._load(given)

    def _load(self, given: LoRARequest) -> Chosen:
        with self._reading:
            if given.load_inplace:
                self._folder.cache_clear()
            folder = self._folder(os.fspath(given.lora_path))
            return Chosen(given, self._read_once(folder.resolve(), tuple(map(stamp_of, adapter_files(folder)))))

    def _read(self, folder: Path, stamps: object) -> Adapter:
        """`stamps` changes with the files, so the cache never gives an adapter that has been saved over."""
        return self._config.model.read_adapter(folder)

    def _refuse_name(self, name: str) -> NoReturn:
        known = ", ".join(map(check.shown, self.named)) or "none"
        raise InvalidRequestError(f"No adapter is named {check.shown(name)}. lora_modules has {known}.", "lora_request")

"""An actor's node, which may lack what the machine that made the job has."""

import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple, Self

from oddsmith.config import EngineArgs, named_adapters
from oddsmith.data.config import EngineProcessorConfig
from oddsmith.errors import ModelLoadError


def node_name() -> str:
    import ray

    return f"the node {socket.gethostname()} ({ray.util.get_node_ip_address()})"


class DriverPaths(NamedTuple):
    folder: str
    """The driver's working folder."""
    files: list[str]
    """The names in the engine's options that are on the driver's disk."""

    @classmethod
    def of(cls, config: EngineProcessorConfig) -> Self:
        args = EngineArgs(config.model_source, **config.engine_kwargs)
        names = map(str, filter(None, [args.model, args.tokenizer, args.lora, *named_adapters(args).values()]))
        return cls(os.getcwd(), list(filter(_exists, names)))

    @contextmanager
    def loading(self) -> Iterator[None]:
        """Around an actor's start. Paths mean what they meant to the driver, and an error names the node."""
        import ray

        if not ray.get_runtime_context().runtime_env.get("working_dir"):  # That is a copy of the driver's folder.
            with suppress(OSError):
                os.chdir(self.folder)
        # Left to the engine, a missing models/mine would be fetched from the Hub, as someone else's model.
        if missing := [name for name in self.files if not _exists(name)]:
            raise ModelLoadError(
                f"{missing[0]} is on the machine that started the job, but not on {node_name()}. "
                "Put it at the same path on every node, or give a Hugging Face id."
            )
        try:
            yield
        except ModelLoadError as error:
            raise ModelLoadError(f"On {node_name()}: {error}") from error


def _exists(name: str) -> bool:
    return os.path.exists(os.path.expanduser(name))

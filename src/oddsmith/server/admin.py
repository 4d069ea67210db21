"""The routes that change what every client gets. They exist only with --enable-admin-routes, which needs a key."""

import asyncio
import os
from pathlib import Path
from typing import Literal

from fastapi import APIRouter
from fastapi.responses import PlainTextResponse
from pydantic import BaseModel, ConfigDict, Field

from oddsmith.base.checks import require, shown
from oddsmith.server.errors import ApiError
from oddsmith.server.service import Service
from oddsmith.server.settings import Settings

UNQUEUED_PATHS = ("/pause", "/resume", "/reset_prefix_cache", "/update_weights_from_disk")
"""A full queue must not shut out the request that would get it moving again."""


class WeightsFolder(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid", protected_namespaces=())
    model_path: str


class AdapterName(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid")
    lora_name: str = Field(min_length=1, max_length=256)
    lora_int_id: int | None = None
    """vLLM's clients may send it. The name is enough."""


class AdapterFolder(AdapterName):
    lora_path: str
    load_inplace: bool = False


def permitted_folder(settings: Settings, given: str, param: str) -> Path:
    """The folder that a request names, from --admin-folder or in full. No link may lead it or its files outside."""
    if settings.admin_folder is None:
        raise ApiError(403, "This server reads no folders. Start it with --admin-folder.", param)
    require(given and "\0" not in given, param, f"{param} must be a path, got {shown(given)}.")
    root = Path(settings.admin_folder)

    def inside(path: Path, spelled: str) -> Path:
        real = Path(os.path.realpath(path))
        if not real.is_relative_to(root):
            raise ApiError(403, f"{shown(spelled)} lies outside the server's --admin-folder.", param)
        return real

    folder = inside(root / given, given)
    try:
        names = os.listdir(folder)
    except OSError as error:
        raise ApiError(404, f"Could not read the folder {shown(given)}: {error.strerror}.", param) from None
    for name in names:
        inside(folder / name, f"{given}/{name}")
    return folder


class _Routes:
    def __init__(self, service: Service) -> None:
        self._settings, self._engine, self._control = service.settings, service.engine, service.engine.control
        self._names, self._adapters, self._changing_adapters = service.names, service.engine.adapters, asyncio.Lock()

    async def pause(self, mode: Literal["abort", "wait", "keep"] = "abort", clear_cache: bool = True) -> dict[str, str]:
        await self._control.pause(mode, clear_cache)
        return {"status": "paused"}

    async def resume(self) -> dict[str, str]:
        self._control.resume()
        return {"status": "resumed"}

    async def is_paused(self) -> dict[str, bool]:
        return {"is_paused": self._control.is_paused}

    async def reset_prefix_cache(self) -> dict[str, bool]:
        self._control.reset_prefix_cache()
        return {"success": True}

    async def update_weights_from_disk(self, body: WeightsFolder) -> dict[str, str]:
        folder = permitted_folder(self._settings, body.model_path, "model_path")
        return self._about(await self._control.update_weights(folder))

    async def load_lora_adapter(self, body: AdapterFolder) -> str:
        name, folder = body.lora_name, permitted_folder(self._settings, body.lora_path, "lora_path")
        require(name not in self._names, "lora_name", f"{shown(name)} is the name of the model itself.")
        async with self._changing_adapters:
            is_free = body.load_inplace or name not in self._adapters.named
            require(is_free, "lora_name", f"{shown(name)} is loaded already. To replace it, set load_inplace.")
            await asyncio.to_thread(self._adapters.add, name, folder)
        return f"Loaded the adapter {shown(name)}."

    async def unload_lora_adapter(self, body: AdapterName) -> str:
        async with self._changing_adapters:
            if body.lora_name not in self._adapters.named:
                raise ApiError(404, f"No adapter is named {shown(body.lora_name)}.", "lora_name")
            self._adapters.remove(body.lora_name)
        return f"Unloaded the adapter {shown(body.lora_name)}."

    async def weight_info(self) -> dict[str, str]:
        return self._about(self._engine.weight_version)

    def _about(self, version: int) -> dict[str, str]:
        """vLLM's versions are strings."""
        return {"weight_version": str(version), "system_fingerprint": self._engine.supervisor.fingerprints[version]}


def add_admin_routes(router: APIRouter, service: Service) -> None:
    if not service.settings.enable_admin_routes:
        return
    routes = _Routes(service)
    router.post("/pause")(routes.pause)
    router.post("/resume")(routes.resume)
    router.get("/is_paused")(routes.is_paused)
    router.post("/reset_prefix_cache")(routes.reset_prefix_cache)
    router.post("/update_weights_from_disk")(routes.update_weights_from_disk)
    router.get("/weight_info")(routes.weight_info)
    if service.engine.config.args.enable_lora:
        router.post("/v1/load_lora_adapter", response_class=PlainTextResponse)(routes.load_lora_adapter)
        router.post("/v1/unload_lora_adapter", response_class=PlainTextResponse)(routes.unload_lora_adapter)

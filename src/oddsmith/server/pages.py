"""The playground's files, which need no key, and what it must know of the model, which does."""

import functools
import gzip
import hashlib
from collections.abc import Iterator
from importlib import resources
from importlib.resources.abc import Traversable
from typing import NamedTuple

import orjson
from fastapi import FastAPI, Response

from oddsmith.display.shades import SHADES
from oddsmith.frontend.chat import turn_in
from oddsmith.server.service import Service

_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript"}
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; base-uri 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


class _File(NamedTuple):
    content: bytes
    media_type: str


def _files_in(folder: Traversable, path: str) -> Iterator[tuple[str, _File]]:
    for file in folder.iterdir():
        if file.is_dir():
            yield from _files_in(file, f"{path}/{file.name}")
        elif media_type := _TYPES.get(file.name.rpartition(".")[2]):
            yield "/" if file.name == "index.html" else f"{path}/{file.name}", _File(file.read_bytes(), media_type)


def _shades_module() -> _File:
    shades = [{"limit": shade.limit, "label": shade.label, "css": shade.css} for shade in SHADES]
    return _File(b"export const SHADES = %s;" % orjson.dumps(shades), _TYPES["js"])


FILES = dict(_files_in(resources.files("oddsmith.server") / "playground", "/playground"))
FILES["/playground/shades.js"] = _shades_module()


def _about_model(service: Service) -> bytes:
    """No public route gives the bytes of a completion's tokens. Here each byte is one character."""
    tokenizer, config = service.tokenizer, service.engine.config
    vocabulary = [tokenizer.token_bytes(token).decode("latin-1") for token in range(config.vocab_size)]
    facts = {
        "vocabulary": vocabulary,
        "vocabularyId": hashlib.sha256(orjson.dumps(vocabulary)).hexdigest()[:16],
        "specialIds": sorted(tokenizer.special_ids),
        "thinks": bool(tokenizer.chat_template and turn_in(tokenizer, []).format.thinking),
        "defaults": dict(config.sampling_defaults),
        "maxLogprobs": config.args.max_logprobs,
    }
    return gzip.compress(orjson.dumps(facts), compresslevel=1)


def add_playground(app: FastAPI, service: Service) -> None:
    about_model = functools.cache(lambda: _about_model(service))

    def serve(path: str, file: _File) -> None:
        @app.get(path, include_in_schema=False)
        async def page() -> Response:
            return Response(file.content, headers=_HEADERS, media_type=file.media_type)

    for path, file in FILES.items():
        serve(path, file)

    @app.get("/playground/model", include_in_schema=False)
    async def model() -> Response:
        content = await service.off_the_loop(about_model)
        return Response(content, headers=_HEADERS | {"Content-Encoding": "gzip"}, media_type="application/json")

"""The routes."""

import time
from collections.abc import AsyncGenerator, Callable
from typing import Annotated

import orjson
from fastapi import APIRouter, Depends, FastAPI, Header, Response
from fastapi.exceptions import RequestValidationError
from fastapi.middleware.cors import CORSMiddleware
from fastapi.security import HTTPBearer
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException

import oddsmith
from oddsmith.base import checks as check
from oddsmith.base.json_data import JsonObject
from oddsmith.errors import InvalidRequestError, OddsmithError
from oddsmith.protocol import requests, responses
from oddsmith.protocol.decisions import Decision, DecisionsRequest
from oddsmith.protocol.embeddings import EmbeddingList, EmbeddingRequest
from oddsmith.protocol.responses_api import shapes
from oddsmith.protocol.responses_api.request import ResponsesRequest
from oddsmith.server.access import AccessMiddleware
from oddsmith.server.admin import add_admin_routes
from oddsmith.server.admission import ModelBody
from oddsmith.server.body import LimitedRoute
from oddsmith.server.errors import error_response
from oddsmith.server.lazy_response import LazyResponse
from oddsmith.server.pages import add_playground
from oddsmith.server.service import Service

IGNORED_HEADER = "X-Oddsmith-Ignored-Fields"
RequestId = Annotated[str | None, Header(alias="X-Request-Id", max_length=256)]
_ERRORS: dict[int | str, JsonObject] = {status: {"model": responses.ErrorResponse} for status in ("4XX", 503)}
_STREAMS: dict[int | str, JsonObject] = {
    200: {"description": "With `stream`, chunks as server-sent events.", "content": {"text/event-stream": {}}}
}


class _Routes:
    def __init__(self, service: Service) -> None:
        self._service, self._tokenizer, self._config = service, service.tokenizer, service.engine.config
        self._started = int(time.time())
        self._body_checker, self._limits = service.admission.body_checker, service.admission.limits
        self._tokenizer_class = self._config.model.checkpoint.tokenizer_class()

    def _checked(self, body: requests.ModelRequest) -> dict[str, str]:
        """Returns the header that names unknown fields."""
        names = self._body_checker.check(body)
        return {IGNORED_HEADER: ", ".join(names)[:2000]} if names else {}

    def _run(self, body: ModelBody, request_id: str | None) -> Response:
        streams = False
        if isinstance(body, requests.GenerationRequest):
            streams, request_id = bool(body.stream), request_id or body.request_id
        return LazyResponse(self._service.respond(body, request_id, streams), streams, self._checked(body))

    async def completions(self, body: requests.CompletionRequest, request_id: RequestId = None) -> Response:
        return self._run(body, request_id)

    async def chat_completions(self, body: requests.ChatRequest, request_id: RequestId = None) -> Response:
        return self._run(body, request_id)

    async def create_response(self, body: ResponsesRequest, request_id: RequestId = None) -> Response:
        return self._run(body, request_id)

    async def decisions(self, body: DecisionsRequest) -> Response:
        return self._run(body, None)

    async def loglikelihood(self, body: requests.LoglikelihoodRequest, request_id: RequestId = None) -> Response:
        return self._run(body, request_id)

    async def surprisal(self, body: requests.SurprisalRequest, request_id: RequestId = None) -> Response:
        return self._run(body, request_id)

    async def embeddings(self, body: EmbeddingRequest, request_id: RequestId = None) -> Response:
        return self._run(body, request_id)

    def _compute(self, body: requests.ModelRequest, work: Callable[[], object]) -> Response:
        async def parts() -> AsyncGenerator[bytes, None]:
            yield await self._service.off_the_loop(lambda: orjson.dumps(work()))

        return LazyResponse(parts(), False, self._checked(body))

    async def tokenize(self, body: requests.TokenizeRequest) -> Response:
        def work() -> object:
            if (body.prompt is None) == (body.messages is None):
                raise InvalidRequestError("Set either prompt or messages.", "prompt")
            if body.prompt is not None:
                tokens = self._limits.encode(body.prompt, body.add_special_tokens is not False, "prompt")
            else:
                chat = self._service.admission.render(body, body.messages or [])
                tokens = self._limits.encode(chat, body.add_special_tokens is True, "messages")
            pieces = self._tokenizer.convert_ids_to_tokens(tokens) if body.return_token_strs else None
            return {
                "count": len(tokens),
                "max_model_len": self._config.max_model_len,
                "tokens": tokens,
                "token_strs": pieces,
            }

        return self._compute(body, work)

    async def detokenize(self, body: requests.DetokenizeRequest) -> Response:
        def work() -> object:
            self._limits.check_tokens(body.tokens, "tokens")
            tokens = check.token_ids("tokens", body.tokens, self._config.vocab_size)
            return {"prompt": self._tokenizer.decode(tokens)}

        return self._compute(body, work)

    async def tokenizer_info(self) -> responses.TokenizerInfo:
        return responses.TokenizerInfo(
            tokenizer_class=self._tokenizer_class,
            bos_token=self._tokenizer.bos_token,
            eos_token=self._tokenizer.eos_token,
            pad_token=self._tokenizer.pad_token,
            chat_template=self._tokenizer.chat_template,
        )

    async def models(self) -> responses.ModelList:
        names = [*self._service.names, *self._service.engine.adapters.named]
        return responses.ModelList(object="list", data=[await self.model(name) for name in names])

    async def model(self, model: str) -> responses.ModelCard:
        self._body_checker.check_model(model)
        adapter = self._service.engine.adapters.named.get(model)
        return responses.ModelCard(
            id=model,
            object="model",
            created=self._started,
            owned_by="oddsmith",
            root=str(adapter.lora_request.lora_path) if adapter else self._config.model_name,
            parent=self._service.names[0] if adapter else None,
            max_model_len=self._config.max_model_len,
            permission=[],
        )

    async def health(self) -> Response:
        self._service.engine.check_health()
        return Response()

    async def version(self) -> responses.Version:
        return responses.Version(version=oddsmith.__version__)

    async def metrics(self) -> Response:
        return Response(self._service.metrics.text(), media_type=CONTENT_TYPE_LATEST)


def build_app(service: Service) -> FastAPI:
    settings, routes = service.settings, _Routes(service)
    # The usual documentation pages load their scripts from another site.
    app = FastAPI(
        title="Oddsmith",
        version=oddsmith.__version__,
        docs_url=None,
        redoc_url=None,
        responses=_ERRORS,
        root_path=settings.root_path,
    )
    app.state.settings = settings
    app.get("/health", response_class=Response)(routes.health)
    app.get("/version")(routes.version)
    add_playground(app, service)

    # AccessMiddleware checks the key, before any body is read; this only says so in the OpenAPI document.
    guarded = APIRouter(
        route_class=LimitedRoute, dependencies=[Depends(HTTPBearer(auto_error=False))] if settings.api_key else []
    )
    guarded.post("/v1/completions", response_model=responses.Completion, responses=_STREAMS)(routes.completions)
    guarded.post("/v1/chat/completions", response_model=responses.ChatCompletion, responses=_STREAMS)(
        routes.chat_completions
    )
    guarded.post("/v1/responses", response_model=shapes.Response, responses=_STREAMS)(routes.create_response)
    guarded.post("/v1/decisions", response_model=Decision)(routes.decisions)
    guarded.post("/v1/loglikelihood", response_model=responses.LoglikelihoodList)(routes.loglikelihood)
    guarded.post("/v1/surprisal", response_model=responses.SurprisalList)(routes.surprisal)
    guarded.post("/v1/embeddings", response_model=EmbeddingList)(routes.embeddings)
    guarded.post("/tokenize", response_model=responses.Tokenized)(routes.tokenize)
    guarded.post("/detokenize", response_model=responses.Detokenized)(routes.detokenize)
    guarded.get("/tokenizer_info")(routes.tokenizer_info)
    guarded.get("/v1/models")(routes.models)
    guarded.get("/v1/models/{model:path}")(routes.model)
    guarded.get("/metrics", response_class=Response, responses={200: {"content": {"text/plain": {}}}})(routes.metrics)
    add_admin_routes(guarded, service)
    app.include_router(guarded)

    for kind in (HTTPException, RequestValidationError, OddsmithError, Exception):
        app.add_exception_handler(kind, error_response)
    app.add_middleware(AccessMiddleware, settings=settings)
    if settings.allowed_origins:
        exposed = [IGNORED_HEADER, "Retry-After"]
        app.add_middleware(
            CORSMiddleware,
            allow_origins=settings.allowed_origins,
            allow_methods=["*"],
            allow_headers=["*"],
            expose_headers=exposed,
        )
    return app

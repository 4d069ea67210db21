"""The routes that generate, for the server and for batch files alike."""

from oddsmith.base.json_data import JsonObject
from oddsmith.protocol.replies import ChatReply, CompletionReply, Reply, ReplyContext
from oddsmith.protocol.requests import ChatRequest, CompletionRequest
from oddsmith.protocol.responses_api.reply import ResponsesReply
from oddsmith.protocol.responses_api.request import ResponsesRequest
from oddsmith.protocol.translate import AnyGeneration, Translated
from oddsmith.text.tokenizer import Tokenizer

GENERATING_ROUTES: dict[str, type[AnyGeneration]] = {
    "/v1/chat/completions": ChatRequest,
    "/v1/completions": CompletionRequest,
    "/v1/responses": ResponsesRequest,
}


def reply_to(
    request: AnyGeneration, translated: Translated, envelope: JsonObject, tokenizer: Tokenizer, tokens_as_ids: bool
) -> Reply:
    """`tokens_as_ids` is the default for a request that does not say."""
    as_ids = tokens_as_ids if request.return_tokens_as_token_ids is None else request.return_tokens_as_token_ids
    context = ReplyContext(envelope, tokenizer, as_ids, translated.params, translated.prompts[0])
    if isinstance(request, ResponsesRequest):
        return ResponsesReply(request, context)
    return ChatReply(request, context) if isinstance(request, ChatRequest) else CompletionReply(request, context)

"""OpenAI's embeddings: the request, the response, and the way from one to the other."""

from collections.abc import Sequence
from typing import Literal

import numpy as np
from pydantic import Field

from oddsmith.base.checks import require
from oddsmith.base.json_data import JsonObject, without_nulls
from oddsmith.engine.resolve import EngineConfig
from oddsmith.frontend.embedding import as_embedding, embedding_asks
from oddsmith.frontend.frontend import Ask
from oddsmith.outputs import RequestOutput
from oddsmith.pooling_params import PoolingParams
from oddsmith.protocol.logprobs import encoded_array
from oddsmith.protocol.replies import WholeReply, usage
from oddsmith.protocol.requests import ModelRequest, Prompts, listed_prompts
from oddsmith.protocol.responses import Closed, EncodedArray, Usage


class EmbeddingRequest(ModelRequest):
    input: Prompts
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: int | None = None
    pooling_type: str | None = Field(None, description="last or mean.")
    use_activation: bool | None = Field(None, description="Scale the embedding to length 1.")
    return_hidden_states: bool | None = None
    truncate_prompt_tokens: int | None = None
    truncation_side: Literal["left", "right"] | None = None
    add_special_tokens: bool | None = None
    cache_salt: str | None = None
    priority: int | None = None
    user: str | None = Field(None, description="For the client's own records.")

    @property
    def prompts(self) -> list[JsonObject]:
        require(self.input, "input", "input is empty. Give it at least one token.")
        return listed_prompts(self.input, self.cache_salt)

    @property
    def tokenization(self) -> JsonObject:
        return without_nulls({"add_special_tokens": self.add_special_tokens, "truncation_side": self.truncation_side})

    def asks(self, config: EngineConfig) -> list[Ask]:
        params = PoolingParams(
            pooling_type=self.pooling_type,
            use_activation=self.use_activation,
            dimensions=self.dimensions,
            truncate_prompt_tokens=self.truncate_prompt_tokens,
            return_hidden_states=bool(self.return_hidden_states),
        )
        return embedding_asks(config, self.prompts, params, self.priority or 0)


class Embedding(Closed):
    index: int
    object: Literal["embedding"]
    embedding: list[float] | str
    hidden_states: EncodedArray | None = None


class EmbeddingList(Closed):
    id: str
    object: Literal["list"]
    created: int
    model: str
    system_fingerprint: str
    data: list[Embedding]
    usage: Usage


class EmbeddingReply(WholeReply):
    def __init__(self, request: EmbeddingRequest, envelope: JsonObject) -> None:
        self._as_base64, self._envelope = request.encoding_format == "base64", envelope

    def whole(self, outputs: Sequence[RequestOutput]) -> JsonObject:
        data = [self._entry(index, output) for index, output in enumerate(outputs)]
        head = self._envelope | {"id": f"embd-{self._envelope['id']}", "object": "list"}
        return head | {"data": data, "usage": usage(outputs)}

    def _entry(self, index: int, output: RequestOutput) -> JsonObject:
        pooled = as_embedding(output).outputs
        entry: JsonObject = {"index": index, "object": "embedding", "embedding": pooled.embedding}
        if self._as_base64:
            entry["embedding"] = encoded_array(np.array(pooled.embedding, np.float32))["data"]
        if pooled.hidden_states is not None:
            entry["hidden_states"] = encoded_array(pooled.hidden_states)
        return entry

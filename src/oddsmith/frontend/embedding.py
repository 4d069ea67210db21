"""An embedding is a request that generates nothing, and has its prompt's hidden states pooled."""

from collections.abc import Sequence

from oddsmith.base import checks as check
from oddsmith.base.options import changed
from oddsmith.decoding.pooling import Pooling
from oddsmith.engine.resolve import EngineConfig
from oddsmith.errors import GenerationError
from oddsmith.frontend.frontend import Ask
from oddsmith.outputs import EmbeddingRequestOutput, RequestOutput
from oddsmith.pooling_params import PoolingParams
from oddsmith.sampling_params import RequestOutputKind, SamplingParams


def embedding_asks(config: EngineConfig, prompts: Sequence[object], params: object, priority: object = 0) -> list[Ask]:
    if not isinstance(params, PoolingParams | None):
        check.refuse("pooling_params", params, "a PoolingParams")
    settled = PoolingParams(**(config.args.pooler_config or {}) | changed(params or PoolingParams()))
    width = config.model.size.cache.hidden_size
    pooling = Pooling(
        averages=settled.pooling_type == "mean",
        dimensions=check.integer("dimensions", settled.dimensions or width, 1, width),
        normalizes=settled.use_activation is not False,
        kept_width=width if settled.return_hidden_states else 0,
    )
    no_tokens = SamplingParams(
        max_tokens=0, truncate_prompt_tokens=settled.truncate_prompt_tokens, output_kind=RequestOutputKind.FINAL_ONLY
    )
    return [Ask(prompt, no_tokens, priority, pooling=pooling) for prompt in prompts]


def as_embedding(output: RequestOutput) -> EmbeddingRequestOutput:
    if output.pooled is None:
        raise GenerationError(output.error or "The request was aborted before it had its embedding.")
    return EmbeddingRequestOutput(
        output.request_id, output.pooled, output.prompt_token_ids, output.num_cached_tokens, output.weight_version
    )

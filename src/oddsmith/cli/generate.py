from typing import Annotated

import typer

from oddsmith.base.json_data import JsonObject
from oddsmith.cli import options
from oddsmith.cli.terminal import print_note
from oddsmith.config import EngineArgs

_MAX_TOKENS = 32


@options.with_flags(sampling=options.SAMPLING, engine=options.ENGINE_BESIDE_SAMPLING)
def generate(
    model: options.Model,
    prompts: Annotated[list[str] | None, typer.Argument(help="Or standard input.", show_default=False)] = None,
    as_json: options.AsJson = False,
    *,
    sampling: JsonObject,
    engine: JsonObject,
) -> None:
    """Continue each prompt, by 32 tokens unless --max-tokens says otherwise."""
    from oddsmith.cli.replies import reply
    from oddsmith.frontend.local import LocalEngine

    prompts, fields = options.texts_or_stdin(prompts), options.sampling_fields(sampling)
    local = LocalEngine(EngineArgs(model, **engine))
    params = options.over_defaults(local.config.sampling_defaults, fields, _MAX_TOKENS)
    for prompt in prompts:
        output = reply(local, prompt, params, as_json=as_json, echo=prompt)
        if not as_json:
            endings = " and ".join(sorted({str(completion.finish_reason) for completion in output.outputs}))
            tokens = sum(len(completion.token_ids) for completion in output.outputs)
            seed = f", seed {output.seed}" if params.temperature and not params.use_beam_search else ""
            print_note(f"[{tokens} tokens, ended by {endings}{seed}]")

from typing import Annotated, Any

import typer

from oddsmith.cli import options
from oddsmith.cli.terminal import print_note

_MAX_TOKENS = 32


@options.with_flags(sampling=options.SAMPLING, engine=options.ENGINE)
def generate(
    model: options.Model,
    prompts: Annotated[list[str] | None, typer.Argument(help="Or standard input.", show_default=False)] = None,
    as_json: options.AsJson = False,
    *,
    sampling: dict[str, Any],
    engine: dict[str, Any],
) -> None:
    """Continue each prompt, by 32 tokens unless --max-tokens says otherwise."""
    from oddsmith.cli.replies import reply
    from oddsmith.llm_engine import LLMEngine

    prompts, fields = options.texts_or_stdin(prompts), options.sampling_fields(sampling)
    llm_engine = LLMEngine(model, **engine)
    params = options.over_defaults(llm_engine._setup.sampling_defaults, fields, _MAX_TOKENS)
    for prompt in prompts:
        output = reply(llm_engine, prompt, params, as_json=as_json, echo=prompt)
        if not as_json:
            endings = " and ".join(sorted({str(completion.finish_reason) for completion in output.outputs}))
            tokens = sum(len(completion.token_ids) for completion in output.outputs)
            seed = f", seed {output.seed}" if params.temperature and not params.use_beam_search else ""
            print_note(f"[{tokens} tokens, ended by {endings}{seed}]")

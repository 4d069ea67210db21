from pathlib import Path
from typing import Annotated

import typer

from oddsmith.base.json_data import JsonObject
from oddsmith.cli import options
from oddsmith.cli.terminal import print_note
from oddsmith.config import EngineArgs
from oddsmith.errors import InvalidRequestError

_MAX_TOKENS = 256
_Overwrite = Annotated[
    bool, typer.Option("--overwrite", help="Replace the output, and unfinished work of another job.")
]


@options.with_flags(sampling=options.SAMPLING, engine=options.ENGINE_BESIDE_SAMPLING)
def batch(
    model: options.Model,
    source: Annotated[Path, typer.Argument(metavar="IN", help=".jsonl, .csv, .tsv, .parquet or .txt")],
    target: Annotated[Path, typer.Argument(metavar="OUT", help=".parquet or .jsonl")],
    score: Annotated[bool, typer.Option("--score", help="Score each row's completion, or its text.")] = False,
    classify: Annotated[bool, typer.Option("--classify", help="Weigh each row's labels against each other.")] = False,
    label: Annotated[list[str] | None, typer.Option(help="Classify, with this as a label. Repeatable.")] = None,
    column: Annotated[str | None, typer.Option(help="The column that has the text.")] = None,
    chat: Annotated[bool, typer.Option("--chat", help="Send the text as a user's message.")] = False,
    system: Annotated[str | None, typer.Option(help="The system message, for --chat.")] = None,
    on_ray: Annotated[bool, typer.Option("--ray", help="Run on Ray.")] = False,
    concurrency: Annotated[int | None, typer.Option(min=1, help="How many actors, for --ray.")] = None,
    overwrite: _Overwrite = False,
    *,
    sampling: JsonObject,
    engine: JsonObject,
) -> None:
    """Continue, score or classify each row of a file. The same command resumes a stopped job."""
    from oddsmith.data.generation_config import generation_defaults
    from oddsmith.data.table_job import Recipe, TableJob
    from oddsmith.data.tasks import check_fields

    for conflict, message in [
        (score and (classify or label or chat), "--score cannot go with --classify, --label or --chat."),
        (system is not None and not chat, "--system needs --chat."),
        (concurrency and not on_ray, "--concurrency needs --ray."),
    ]:
        if conflict:
            raise InvalidRequestError(message)
    fields = options.sampling_fields(sampling)
    args = EngineArgs(model, seed=fields.pop("seed", None), **engine)
    recipe = Recipe("score" if score else "generate", fields, column, chat, system, label)
    if classify or label:
        recipe.task = "classify"
    check_fields(recipe.task, fields, args.max_logprobs)
    defaults = generation_defaults(model, engine, recipe.task)
    recipe.generation_defaults = {name: value for name, value in defaults.items() if name not in fields}
    if recipe.task == "generate":
        options.over_defaults(defaults, fields, _MAX_TOKENS)  # A conflict between them would fail every row.
        fields.setdefault("max_tokens", max(_MAX_TOKENS, fields.get("min_tokens", 0)))
    counts = TableJob(source, target, args, recipe, concurrency or int(on_ray), print_note).run(overwrite)
    raise typer.Exit(counts.errors == counts.rows)


@options.with_flags(engine=options.ENGINE)
def run_batch(
    source: Annotated[Path, typer.Option("-i", "--input-file", help="Requests in OpenAI's batch format.")],
    target: Annotated[Path, typer.Option("-o", "--output-file", help="Where the responses go.")],
    model: Annotated[str, typer.Option(help="A Hugging Face id, a folder or a GGUF file.")],
    served_model_name: Annotated[
        list[str] | None, typer.Option(help="What requests call the model. Repeatable.")
    ] = None,
    overwrite: _Overwrite = False,
    *,
    engine: JsonObject,
) -> None:
    """Answer a file of OpenAI requests. The same command resumes a stopped job."""
    from oddsmith.data.openai_job import OpenAIJob

    counts = OpenAIJob(source, target, EngineArgs(model, **engine), served_model_name or [], print_note).run(overwrite)
    raise typer.Exit(counts.errors == counts.rows)

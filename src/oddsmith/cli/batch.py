import os
from pathlib import Path
from typing import Annotated

import typer

from oddsmith.base.json_data import JsonObject, without_nulls
from oddsmith.cli import options
from oddsmith.cli.terminal import print_note
from oddsmith.config import EngineArgs
from oddsmith.errors import InvalidRequestError

_MAX_TOKENS = 256
_FOLDERS = "With --ray, also a folder of Parquet or its URL."
_Overwrite = Annotated[
    bool, typer.Option("--overwrite", help="Replace the output, and unfinished work of another job.")
]


@options.with_flags(sampling=options.SAMPLING, engine=options.ENGINE_BESIDE_SAMPLING)
def batch(
    model: options.Model,
    source: Annotated[str, typer.Argument(metavar="IN", help=f".jsonl, .csv, .tsv, .parquet or .txt. {_FOLDERS}")],
    target: Annotated[str, typer.Argument(metavar="OUT", help=f".parquet, .jsonl, .csv or .tsv. {_FOLDERS}")],
    score: Annotated[bool, typer.Option("--score", help="Score each row's completion, or its text.")] = False,
    classify: Annotated[bool, typer.Option("--classify", help="Weigh each row's labels against each other.")] = False,
    embed: Annotated[bool, typer.Option("--embed", help="Give each row's embedding.")] = False,
    label: Annotated[list[str] | None, typer.Option(help="Classify, with this as a label. Repeatable.")] = None,
    labels: Annotated[
        str | None, typer.Option(help='Classify, with spellings for each label: {"yes": [" yes", " Yes"], ...}.')
    ] = None,
    surprisal: Annotated[
        bool, typer.Option("--surprisal", help="Write a row for each word, with its surprisal.")
    ] = False,
    unit: Annotated[str | None, typer.Option(help="word or token, for --surprisal.")] = None,
    plain_sum: options.NoBoundaryCorrection = False,
    separator: Annotated[str | None, typer.Option(help="What joins a row's regions, in place of a space.")] = None,
    stride: Annotated[int | None, typer.Option(help="How far --surprisal moves its window along a long text.")] = None,
    turns: options.Turns = None,
    template: Annotated[str | None, typer.Option(help="Builds each text from columns: 'Q: {question}\\nA:'.")] = None,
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
    """Continue, score, classify or embed a file's rows, or score their words. Run it again to resume a stopped job."""
    from oddsmith.analysis.classification import read_labels
    from oddsmith.analysis.surprisal import SurprisalOptions
    from oddsmith.data.config import Task
    from oddsmith.data.folder_job import FolderJob
    from oddsmith.data.generation_config import generation_defaults
    from oddsmith.data.location import is_url
    from oddsmith.data.recipe import Recipe
    from oddsmith.data.table_job import TableJob
    from oddsmith.data.tasks import check_fields

    classify = classify or bool(label) or labels is not None
    in_folders = any(is_url(name) or name.endswith("/") or os.path.isdir(name) for name in (source, target))
    options.refuse_conflicts(
        (score and (classify or chat), "--score cannot go with --classify, --label, --labels or --chat."),
        (surprisal and (score or classify or chat), "--surprisal cannot go with --score, --chat or classifying."),
        (embed and (score or classify or surprisal), "--embed cannot go with --score, --surprisal or classifying."),
        (engine.get("return_sampling_mask"), "--return-sampling-mask cannot go with batch: it has no column for it."),
        (label and labels is not None, "Give --label or --labels, not both."),
        (template is not None and column and not score, "--column can go with --template only in --score."),
        (system is not None and not chat, "--system needs --chat."),
        (turns is not None and not score, "--turns needs --score."),
        (concurrency and not on_ray, "--concurrency needs --ray."),
        (in_folders and not on_ray, "A folder or a URL needs --ray. Without it, IN and OUT must each be a plain file."),
    )
    of_words = {
        "unit": unit,
        "boundary_correction": False if plain_sum else None,
        "separator": separator,
        "stride": stride,
    }
    task_kwargs = without_nulls(of_words)
    if task_kwargs and not surprisal:
        raise InvalidRequestError("--unit, --no-boundary-correction, --separator and --stride need --surprisal.")
    SurprisalOptions(**task_kwargs)
    if turns is not None:
        task_kwargs["turns"] = options.parse_turns(turns)
    fields = options.sampling_fields(sampling)
    args = EngineArgs(model, seed=fields.pop("seed", None), **engine)
    flags: dict[Task, bool] = {"score": score, "classify": classify, "surprisal": surprisal, "embed": embed}
    task: Task = next((task for task, is_set in flags.items() if is_set), "generate")
    recipe = Recipe(task, fields, column, chat, system, label, template, task_kwargs or None)
    if labels is not None:
        recipe.labels = options.parse_json("labels", labels)
    if label or labels is not None:
        read_labels(recipe.labels)  # Or every row would fail.
    check_fields(recipe.task, fields, args.max_logprobs)
    defaults = generation_defaults(model, engine, recipe.task)
    recipe.generation_defaults = {name: value for name, value in defaults.items() if name not in fields}
    if recipe.task == "generate":
        options.over_defaults(defaults, fields, _MAX_TOKENS)  # A conflict between them would fail every row.
        fields.setdefault("max_tokens", max(_MAX_TOKENS, fields.get("min_tokens", 0)))
    if in_folders:
        counts = FolderJob(source, target, args, recipe, concurrency or 1, print_note).run(overwrite)
    else:
        actors = concurrency or int(on_ray)
        counts = TableJob(Path(source), Path(target), args, recipe, actors, print_note).run(overwrite)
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

import importlib.util
import sys

import typer

from oddsmith.errors import OddsmithError


def evaluate(context: typer.Context) -> None:
    """Run lm-evaluation-harness on this engine. Takes its arguments: --model_args pretrained=MODEL --tasks ..."""
    if not importlib.util.find_spec("lm_eval"):
        raise OddsmithError('This needs lm-evaluation-harness. Install Oddsmith with its extra: pip install ".[eval]"')
    from lm_eval.__main__ import cli_evaluate

    import oddsmith.evaluation  # noqa: F401  (Registers the model.)

    arguments = context.args or ["--help"]
    if arguments[0] not in ("ls", "validate"):
        # The user's come later, and so outrank these. The harness's default device is a GPU, even with none.
        arguments = ["run", "--model", "oddsmith", "--device", "cpu", *arguments[arguments[0] == "run" :]]
    sys.argv = ["oddsmith eval", *arguments]
    cli_evaluate()

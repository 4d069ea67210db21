"""Keeps the lines of a text file that a model finds natural, on Ray Data."""

import argparse
from pathlib import Path

import ray.data

from oddsmith.data import EngineProcessorConfig, build_processor

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("output", type=Path, help="A folder for the Parquet files.")
parser.add_argument("--input", default=str(Path(__file__).resolve().with_name("texts.txt")))
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--most", type=float, default=300, help="The highest perplexity to keep.")
args = parser.parse_args()

# Built before any Dataset, so that it is Oddsmith that starts Ray.
processor = build_processor(
    EngineProcessorConfig(model_source=args.model, task_type="score"),
    postprocess=lambda row: {"text": row["text"], "perplexity": row["perplexity"]},
)
scored = processor(ray.data.read_text(args.input))
scored.filter(lambda row: row["perplexity"] <= args.most).write_parquet(str(args.output.resolve()), mode="error")

for row in ray.data.read_parquet(str(args.output.resolve())).take(10):
    print(f"{row['perplexity']:6.1f}  {row['text']!r}")

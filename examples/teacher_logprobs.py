"""Writes a teacher's top-k logprobs on the assistant's tokens of each conversation, for distillation."""

import argparse
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet
import ray.data

from oddsmith.data import EngineProcessorConfig, build_processor, read_provenance

PAIRS = [("What is the capital of France?", "The capital of France is Paris."), ("Name a prime number.", "Seven.")]

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("output", type=Path, help="A folder for the Parquet files.")
parser.add_argument("--input", help="Parquet with the columns question and answer.")
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("-k", type=int, default=50)
args = parser.parse_args()


def conversation(row):
    messages = [{"role": "user", "content": row["question"]}, {"role": "assistant", "content": row["answer"]}]
    return {"messages": messages, "sampling_params": {"logprobs": args.k, "detokenize": False}}


def targets(row):
    """Entry i is the teacher's distribution for input_ids[positions[i]]."""
    return {
        "input_ids": row["prompt_token_ids"],
        "positions": row["scored_positions"],
        "top_ids": [[one["token_id"] for one in entry["top"]] for entry in row["logprobs"]],
        "top_logprobs": [[one["logprob"] for one in entry["top"]] for entry in row["logprobs"]],
        "tail_probability": [entry["tail_probability"] for entry in row["logprobs"]],
    }


config = EngineProcessorConfig(
    model_source=args.model,
    task_type="score",
    engine_kwargs={"max_logprobs": args.k},
    output_types={"top_ids": pa.list_(pa.list_(pa.int32())), "top_logprobs": pa.list_(pa.list_(pa.float32()))},
)
processor = build_processor(config, conversation, targets)
if args.input:
    dataset = ray.data.read_parquet(args.input)
else:
    dataset = ray.data.from_items([{"question": question, "answer": answer} for question, answer in PAIRS])
processor(dataset).write_parquet(str(args.output.resolve()), mode="error")

row = next(pyarrow.parquet.ParquetFile(next(args.output.iterdir())).iter_batches(1)).to_pylist()[0]
print("Teacher:", read_provenance(args.output)["model"])
print(f"{len(row['positions'])} tokens in row 0; the top {args.k} miss at most {max(row['tail_probability']):.1%}.")

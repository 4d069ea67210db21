"""Trains a student on a Parquet file of a teacher's top-k logprobs. The two must share a vocabulary."""

import argparse

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from oddsmith import LLM, SamplingParams
from oddsmith.training import TeacherBatch, teacher_batches

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("teacher", help="The output of a job that scored or generated with logprobs.")
parser.add_argument("output", help="A folder for the trained student.")
parser.add_argument("--student", default="HuggingFaceTB/SmolLM2-135M")
parser.add_argument("--epochs", type=int, default=1)
parser.add_argument("--batch-size", type=int, default=4)
args = parser.parse_args()


def divergence(student, batch):
    """The mean KL from the teacher, over its top k tokens and one bucket for all others."""
    logits = student(batch.input_ids, attention_mask=batch.attention_mask).logits[batch.loss_mask]
    top = logits.log_softmax(-1).gather(-1, batch.top_ids[batch.loss_mask])
    teacher_top, teacher_tail = batch.top_logprobs[batch.loss_mask].exp(), batch.tail_probability[batch.loss_mask]
    tail = (1 - (top.exp() * (teacher_top > 0)).sum(-1)).clamp(min=1e-6).log()
    ours, theirs = torch.column_stack([top, tail]), torch.column_stack([teacher_top, teacher_tail])
    return torch.nn.functional.kl_div(ours, theirs, reduction="batchmean")


def report(when):
    with torch.no_grad():
        held_out_divergence = divergence(student, held_out)
    llm.update_weights(student.named_parameters())
    prompt = held_out.input_ids[0, : held_out.loss_mask[0].int().argmax() + 1].tolist()
    (output,) = llm.generate([prompt], SamplingParams(temperature=0, max_tokens=16), use_tqdm=False)
    print(f"{when}: held-out KL {held_out_divergence:.3f}, and the student writes {output.outputs[0].text!r}")


held_out, *batches = (
    TeacherBatch(*map(torch.from_numpy, batch)) for batch in teacher_batches(args.teacher, args.batch_size)
)
if not batches:
    parser.error("The first batch is held out, and the file has no other. Lower --batch-size.")
student, llm = AutoModelForCausalLM.from_pretrained(args.student, dtype=torch.float32), LLM(args.student)
optimizer = torch.optim.AdamW(student.parameters(), lr=1e-4)
report("Before")
for epoch in range(args.epochs):
    for batch in batches:
        divergence(student, batch).backward()
        optimizer.step()
        optimizer.zero_grad()
    report(f"Epoch {epoch + 1}")
student.save_pretrained(args.output)
AutoTokenizer.from_pretrained(args.student).save_pretrained(args.output)

"""The figures of docs/verify.md: how long verifying takes, and the errors of other engines' runs."""

import json
import socket
import subprocess
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from statistics import median

import httpx
from timing import timed

from oddsmith import EngineArgs, verify
from oddsmith.data.recipe import Recipe
from oddsmith.data.table_job import TableJob

QUESTIONS = [
    "Write a story about a lighthouse.",
    "Explain how vaccines work.",
    "Write a Python function that merges two sorted lists.",
    "What caused the French Revolution?",
    "Give me a recipe for lentil soup.",
    "A train goes 180 km in 2 hours. How far does it go in 5? Show your steps.",
    "Write an email that asks for a day off.",
    "Compare cats and dogs as pets.",
    "Describe the water cycle to a child.",
    "Write a poem about autumn.",
    "How do I make a SQL query faster?",
    "Plan a weekend in Rome.",
]
TOKENS, TOP = 96, 5


def speed(config, args):
    """Whole calls, each of which loads the model."""
    print("| Rows x tokens | Generate (s) | Score (s) | Verify (s) |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        source, made, scored = (Path(folder, name) for name in ("in.txt", "made.parquet", "scored.parquet"))

        def job(source, target, task, **sampling):
            recipe = Recipe(task, {"logprobs": TOP, **sampling}, chat=task == "generate")
            TableJob(source, target, EngineArgs(args.model, seed=0), recipe, 0, lambda note: None).run(True)

        for rows, tokens in [(1, 512), (4, 256), (32, 64)]:
            source.write_text("".join(f"{row}. {QUESTIONS[row % len(QUESTIONS)]}\n" for row in range(rows)))
            seconds = []
            for _ in range(args.rounds):
                generating, _ = timed(job, source, made, "generate", max_tokens=tokens, ignore_eos=True, top_p=0.95)
                scoring, _ = timed(job, made, scored, "score")
                verifying, result = timed(verify, args.model, made, use_tqdm=False)
                assert result.passed
                seconds.append((generating, scoring, verifying))
            cells = (f"{median(column):.2f}" for column in zip(*seconds, strict=True))
            print(f"| {rows} x {tokens} | {' | '.join(cells)} |", flush=True)


def requests():
    """Every other one is greedy."""
    fields = {"max_tokens": TOKENS, "logprobs": True, "top_logprobs": TOP, "seed": 0}
    return [
        {"messages": [{"role": "user", "content": question}], "temperature": 0.8 * (at % 2), **fields}
        for at, question in enumerate(QUESTIONS)
    ]


def from_transformers(folder, dtype):
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=getattr(torch, dtype))
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    torch.manual_seed(0)

    def entry(token, logprobs):
        return {"token": f"token_id:{token}", "logprob": logprobs[token].item()}

    for request in requests():
        inputs = tokenizer.apply_chat_template(request["messages"], add_generation_prompt=True, return_tensors="pt")
        sampling = {"do_sample": True, "temperature": request["temperature"]} if request["temperature"] else {}
        made = model.generate(
            **inputs, **sampling, max_new_tokens=TOKENS, output_logits=True, return_dict_in_generate=True
        )
        content = []
        for token, logits in zip(made.sequences[0, -len(made.logits) :].tolist(), made.logits, strict=True):
            logprobs = logits[0].float().log_softmax(0)
            top = [entry(other, logprobs) for other in logprobs.topk(TOP).indices.tolist()]
            content.append(entry(token, logprobs) | {"top_logprobs": top})
        yield {"choices": [{"logprobs": {"content": content}}]}


@contextmanager
def llama_server(program, file, threads):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [program, "-m", file, "--host", "127.0.0.1", "--port", port, "-t", threads, "-c", 2048]
    process = subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    try:
        with httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=600, trust_env=False) as client:
            while True:
                assert process.poll() is None, f"{program} could not serve {file}."
                with suppress(httpx.ConnectError):
                    if client.get("/health").is_success:
                        break
                time.sleep(0.2)
            yield client
    finally:
        process.kill()
        process.wait()


def from_llama_cpp(program, file, threads):
    with llama_server(program, file, threads) as client:
        for request in requests():
            yield client.post("/v1/chat/completions", json=request).raise_for_status().json()


def references(config, args):
    folder, threads = config.model.checkpoint.files.folder, config.backend.num_threads
    runs = {f"Transformers, {dtype}": from_transformers(folder, dtype) for dtype in ("float32", "float16", "bfloat16")}
    runs |= {f"llama.cpp, {Path(f).stem}": from_llama_cpp(args.llama_server, f, threads) for f in args.gguf}
    print(
        "| Run | Tokens | Largest error | Mean error | Scaled error | Top-1 agreement | Resembles |\n"
        + "|---" * 7
        + "|"
    )
    for name, responses in runs.items():
        with tempfile.NamedTemporaryFile("w", suffix=".jsonl") as file:
            for request, response in zip(requests(), responses, strict=True):
                print(json.dumps({"request": request, "response": response}), file=file, flush=True)
            found = verify(args.model, file.name, use_tqdm=False).measured
        errors = " | ".join(f"{error:.2g}" for error in (found.largest_error, found.mean_error, found.scaled_error))
        print(f"| {name} | {found.tokens} | {errors} | {found.top1_agreement:.1%} | {found.resembles} |", flush=True)

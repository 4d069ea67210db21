"""What LoRA adapters cost, and how far they lie from PEFT. PEFT writes them, with random factors."""

import tempfile
from pathlib import Path
from statistics import median

import numpy as np
from timing import rate_of
from workloads import PROSE, UNAIDED, WORKLOADS

from oddsmith import LLM, LoRARequest, SamplingParams

RANK, ADAPTERS = 16, 4
ALL_LINEAR = {"target_modules": "all-linear"}
KINDS = {
    "All linear layers": ALL_LINEAR,
    "rsLoRA, with rank patterns": ALL_LINEAR | {"use_rslora": True, "rank_pattern": {"v_proj": 64, "up_proj": 4}},
    "The embeddings and the output layer": {"target_modules": ["embed_tokens", "lm_head"]},
}


def _pretrained(name, dtype):
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(name, dtype=dtype)


def _write(folder, name, seed, settings):
    import peft
    import torch

    torch.manual_seed(seed)
    model = peft.get_peft_model(_pretrained(name, "float32"), peft.LoraConfig(r=RANK, lora_alpha=RANK, **settings))
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data.normal_(0, 0.02)
    model.save_pretrained(folder)
    return LoRARequest(folder.name, seed + 1, folder)


def speed(config, args):
    plain, adapted = (LLM(args.model, enable_lora=enabled, **UNAIDED) for enabled in (False, True))
    with tempfile.TemporaryDirectory() as folder:
        requests = [_write(Path(folder, str(seed)), args.model, seed, ALL_LINEAR) for seed in range(ADAPTERS)]
        for name in ("batch", "prefill", "single"):
            workload = WORKLOADS[name]
            in_turn = [requests[index % ADAPTERS] for index in range(len(workload.prompts()))]
            _, *shares = [  # The first round loads the adapters.
                rate_of(adapted, workload, lora_request=in_turn) / rate_of(plain, workload)
                for _ in range(1 + args.rounds)
            ]
            print(
                f"- `{name}` over {len(set(in_turn))} of rank {RANK}: {median(shares):.2f} of the model's rate "
                f"({min(shares):.2f}-{max(shares):.2f}).",
                flush=True,
            )


def accuracy(config, args):
    import peft
    import torch

    llm = LLM(args.model, enable_lora=True, max_logprobs=-1)
    ids = llm.get_tokenizer().encode(PROSE)[:200]

    def logprobs(request):
        params = SamplingParams(max_tokens=0, prompt_logprobs=-1)
        return llm.generate([ids], params, lora_request=request, use_tqdm=False)[0].prompt_logprobs.arrays.full[1:]

    print("| Adapter | Largest change that it makes | Largest error |\n|---|---|---|")
    for kind, settings in KINDS.items():
        with tempfile.TemporaryDirectory() as folder, torch.no_grad():
            ours = logprobs(_write(Path(folder), args.model, 0, settings))
            reference = peft.PeftModel.from_pretrained(_pretrained(args.model, "float64"), folder).double()
            theirs = reference(torch.tensor([ids])).logits[0, :-1].log_softmax(1).numpy()
        print(f"| {kind} | {np.abs(ours - logprobs(None)).max():.1f} | {np.abs(ours - theirs).max():.1e} |", flush=True)

"""What LoRA adapters cost, with random factors on every linear layer."""

import json
import tempfile
from pathlib import Path
from statistics import median

import numpy as np
from safetensors.numpy import save_file
from timing import rate_of
from workloads import UNAIDED, WORKLOADS

from oddsmith import LLM, LoRARequest
from oddsmith.models.adapter import module_shapes

RANK, ADAPTERS = 16, 4


def _write(folder, model, seed):
    rng, tensors = np.random.default_rng(seed), {}
    for module, (outputs, inputs) in module_shapes(model).items():
        if module not in (model.embedding, model.output, model.position_embedding):
            tensors[f"{module}.lora_A.weight"] = rng.normal(0, 0.01, (RANK, inputs)).astype(np.float32)
            tensors[f"{module}.lora_B.weight"] = rng.normal(0, 0.01, (outputs, RANK)).astype(np.float32)
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": RANK, "lora_alpha": RANK}))
    return LoRARequest(folder.name, seed + 1, folder)


def main(config, args):
    plain, adapted = (LLM(args.model, enable_lora=enabled, **UNAIDED) for enabled in (False, True))
    with tempfile.TemporaryDirectory() as folder:
        requests = [_write(Path(folder, str(seed)), config.model.architecture, seed) for seed in range(ADAPTERS)]
        for name in ("batch", "prefill", "single"):
            workload = WORKLOADS[name]
            in_turn = [requests[index % ADAPTERS] for index in range(len(workload.prompts()))]
            shares = [
                rate_of(adapted, workload, lora_request=in_turn) / rate_of(plain, workload)
                for _ in range(1 + args.rounds)  # The first loads the adapters.
            ]
            print(f"- `{name}` over {len(set(in_turn))} of rank {RANK}: {median(shares[1:]):.2f} of the model's rate.")

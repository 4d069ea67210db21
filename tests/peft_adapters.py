"""Adapters that PEFT itself writes, and what PEFT computes with them."""

import warnings

import peft
import torch
from reference import Oracle

from oddsmith import LoRARequest

EAGER = {"attn_implementation": "eager", "experts_implementation": "eager"}


def linear_and_embedding_modules(model):
    """By their whole paths. Anchored, so that PEFT takes no other module for one of them."""
    kinds = torch.nn.Linear, torch.nn.Embedding, peft.tuners.lora.layer.Conv1D
    return [name for name, module in model.named_modules() if isinstance(module, kinds)]


def save_adapter(model, folder, seed=0, leaving_out=(), spread=0.1, **settings):
    """By default it changes every linear layer and embedding. Gives a request for it."""
    base = Oracle(model, **EAGER).model.float()
    names = [name for name in linear_and_embedding_modules(base) if not any(part in name for part in leaving_out)]
    settings = {"r": 5, "lora_alpha": 7, "target_modules": "|".join(names), **settings}
    torch.manual_seed(seed)
    with warnings.catch_warnings(action="ignore"):
        adapted = peft.get_peft_model(base, peft.LoraConfig(**settings))
        for name, parameter in adapted.named_parameters():
            if "lora_" in name:
                parameter.data.normal_(0, spread)
        adapted.save_pretrained(folder)
    return LoRARequest(folder.name, seed + 1, folder)


def peft_oracle(model, request):
    oracle = Oracle(model, **EAGER)
    with warnings.catch_warnings(action="ignore"):
        oracle.model = peft.PeftModel.from_pretrained(oracle.model, request.lora_path).double().requires_grad_(False)
    return oracle

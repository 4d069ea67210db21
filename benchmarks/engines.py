"""Each engine behind one interface. Run as a script, in the engine's own environment, it takes orders as JSON lines.

`run` gives the number of tokens generated. `logprobs` gives those of ids[1:], over the whole vocabulary if it can.
"""

import json
import os
import sys
import tempfile
import time

import numpy as np
from engine_basics import CONTEXT, log_softmax
from workloads import UNAIDED, tokens

CACHE_TOKENS = 8192
EVERYTHING = [
    "single",
    "prefill",
    "batch",
    "batch_logprobs",
    "parallel",
    "score",
    "choices",
    "full_vocab",
    "beam",
    "long",
    "shared",
    "chat",
]


def generated(outputs):
    return sum(len(completion.token_ids) for output in outputs for completion in output.outputs)


class Oddsmith:
    workloads = (*EVERYTHING, "batch_json", "beam_wide")

    def __init__(self, folder, threads, cache=None, touches_cache=True, **options):
        import oddsmith
        from oddsmith.backends.paging import BLOCK_SIZE
        from oddsmith.engine.startup import configure

        config, _ = configure(oddsmith.EngineArgs(folder, **options))
        self.params = oddsmith.SamplingParams
        self.llm = oddsmith.LLM(
            folder,
            num_threads=threads,
            max_model_len=CONTEXT,
            max_logprobs=-1,
            kv_cache_memory_bytes=cache or config.block_bytes * CACHE_TOKENS // BLOCK_SIZE,
            **UNAIDED,
            **options,
        )
        # The peers claim their caches at the start. Ours is touched as it is used, so it is used up first.
        before, touched = -1, 0
        while touches_cache and touched > before:
            self.run([tokens(1) for _ in range(256)], {"max_tokens": 1})
            before, touched = touched, self.llm.llm_engine.get_stats().num_touched_blocks

    def run(self, prompts, params):
        self.llm.reset_prefix_cache()
        return generated(self.llm.generate(prompts, self.params(**params), use_tqdm=False))

    def logprobs(self, ids):
        (output,) = self.llm.generate([ids], self.params(max_tokens=0, prompt_logprobs=-1), use_tqdm=False)
        return output.prompt_logprobs.arrays.full[1:]


class Vllm:
    workloads = EVERYTHING

    def __init__(self, folder, threads):
        cores = ",".join(map(str, sorted(os.sched_getaffinity(0))[:threads]))
        os.environ.update(VLLM_CPU_KVCACHE_SPACE="3", VLLM_CPU_OMP_THREADS_BIND=cores)
        os.environ.update(VLLM_HOST_IP="127.0.0.1", VLLM_NO_USAGE_STATS="1")
        import vllm.sampling_params

        self.params = vllm.sampling_params
        self.llm = vllm.LLM(folder, dtype="float32", block_size=32, max_model_len=CONTEXT, max_logprobs=-1)

    def _generate(self, prompts, **params):
        prompts = [{"prompt_token_ids": ids} for ids in prompts]
        return self.llm.generate(prompts, self.params.SamplingParams(**params), use_tqdm=False)

    def run(self, prompts, params):
        self.llm.reset_prefix_cache()
        if not params.get("use_beam_search"):
            return generated(self._generate(prompts, **params))
        search = self.params.BeamSearchParams(params["n"], params["max_tokens"], ignore_eos=True)
        outputs = self.llm.beam_search([{"prompt_token_ids": ids} for ids in prompts], search)
        return sum(len(beam.tokens) - len(prompts[0]) for output in outputs for beam in output.sequences)

    def logprobs(self, ids):
        (output,) = self._generate([ids], max_tokens=1, prompt_logprobs=1)
        return [position[token].logprob for position, token in zip(output.prompt_logprobs[1:], ids[1:], strict=True)]


class Transformers:
    workloads = EVERYTHING[:-2]  # It would read the prompt of `shared` 32 times, and pad those of `chat`.

    def __init__(self, folder, threads, device="cpu", dtype="float32"):
        import torch
        import transformers

        torch.set_num_threads(threads)
        torch.set_grad_enabled(False)
        self.torch, self.model = torch, transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
        self.model.to(device)
        self.model.generation_config.eos_token_id = None

    def run(self, prompts, params):
        ids, n, top = self.torch.tensor(prompts, device=self.model.device), params.get("n", 1), params.get("logprobs")
        if "prompt_logprobs" in params:
            for row in ids:  # One at a time was faster than as a batch.
                self.model(row[None], use_cache=False).logits.log_softmax(-1).topk(params["prompt_logprobs"])
            return len(prompts)
        options = {"do_sample": False}
        if params.get("use_beam_search"):
            options, top = {"num_beams": n}, None
        elif params["temperature"]:
            options = {"do_sample": True, "temperature": params["temperature"], "top_p": params["top_p"], "top_k": 0}
        output = self.model.generate(
            ids,
            attention_mask=self.torch.ones_like(ids),
            max_new_tokens=params["max_tokens"],
            num_return_sequences=n,
            return_dict_in_generate=True,
            output_logits=bool(top),
            pad_token_id=0,
            **options,
        )
        for logits in output.logits or ():
            logprobs = logits.log_softmax(-1)
            if top > 0:
                logprobs.topk(top)
        return output.sequences[:, ids.shape[1] :].numel()

    def logprobs(self, ids):
        logits = self.model(self.torch.tensor([ids], device=self.model.device)).logits[0, :-1]
        return logits.to(self.torch.promote_types(logits.dtype, self.torch.float32)).log_softmax(-1).cpu().numpy()


class CTranslate2:
    workloads = ("single", "prefill", "batch", "parallel", "score", "beam", "long", "chat")

    def __init__(self, folder, threads, compute_type="float32"):
        import ctranslate2
        import transformers

        self.names = transformers.AutoTokenizer.from_pretrained(folder).convert_ids_to_tokens
        with tempfile.TemporaryDirectory() as converted:
            ctranslate2.converters.TransformersConverter(folder).convert(converted, force=True)
            self.generator = ctranslate2.Generator(converted, compute_type=compute_type, intra_threads=threads)

    def run(self, prompts, params):
        prompts, options = list(map(self.names, prompts)), {}
        if "prompt_logprobs" in params:  # It has no top-k to give.
            return len(self.generator.score_batch(prompts))
        if params.get("use_beam_search"):
            options = {"beam_size": params["n"]}
        elif params["temperature"]:
            options = {
                "sampling_topk": 0,
                "sampling_topp": params["top_p"],
                "sampling_temperature": params["temperature"],
            }
        results = self.generator.generate_batch(
            prompts,
            num_hypotheses=params.get("n", 1),
            min_length=params["max_tokens"],
            max_length=params["max_tokens"],
            include_prompt_in_result=False,  # Lets it compute the prompt in one pass.
            **options,
        )
        return sum(len(ids) for result in results for ids in result.sequences_ids)

    def logprobs(self, ids):
        return log_softmax(np.array(self.generator.forward_batch([ids]))[0, :-1])


def llama_cpp(folder, threads, **options):
    from llama_cpp_engine import LlamaCpp

    return LlamaCpp(folder, threads, **options)


ENGINES = {
    "Oddsmith": ("oddsmith", Oddsmith, {}),
    "vLLM f32": ("vllm", Vllm, {}),
    "Transformers f32": ("transformers", Transformers, {}),
    "CTranslate2 f32": ("ctranslate2", CTranslate2, {}),
    "llama.cpp f16": ("llama_cpp", llama_cpp, {}),
    "Oddsmith int8": ("oddsmith", Oddsmith, {"quantization": "int8"}),
    "CTranslate2 int8": ("ctranslate2", CTranslate2, {"compute_type": "int8"}),
    "llama.cpp Q8_0": ("llama_cpp", llama_cpp, {"quantized": True}),
}
"""Each with the module that it needs."""
GGUF_ENGINES = {
    "Oddsmith, original": ("oddsmith", Oddsmith, {}),
    "Oddsmith, float32": ("oddsmith", Oddsmith, {}),
    "Oddsmith, int8": ("oddsmith", Oddsmith, {"activation_dtype": "int8"}),
    "llama.cpp": ("llama_cpp", llama_cpp, {}),
}
ALL_ENGINES = ENGINES | GGUF_ENGINES


def serve(name, folder, threads):
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # Engines print.
    _, build, options = ALL_ENGINES[name]
    engine = build(folder, int(threads), **options)
    print(json.dumps(engine.workloads), file=answers)
    for order in map(json.loads, sys.stdin):
        start, count = time.perf_counter(), None
        if "save" in order:
            np.save(order["save"], np.asarray(engine.logprobs(order["ids"]), np.float32))
        else:
            count = engine.run(order["prompts"], order["params"])
        print(json.dumps([time.perf_counter() - start, count]), file=answers)


if __name__ == "__main__":
    serve(*sys.argv[1:])

"""llama.cpp through its C interface, which batches where its Python class does not. For Llama-architecture models."""

import ctypes
import json
import multiprocessing
import tempfile
from pathlib import Path

import llama_cpp as c
import numpy as np
from engine_basics import CONTEXT, log_softmax

SEQUENCES = 32


def convert(folder, target, quantized):
    import gguf
    import ml_dtypes  # noqa: F401  (Lets NumPy read bfloat16.)
    from safetensors.numpy import load_file

    config = json.loads(Path(folder, "config.json").read_text())
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    writer = gguf.GGUFWriter(target, "llama")
    for add, key in [
        (writer.add_context_length, "max_position_embeddings"),
        (writer.add_embedding_length, "hidden_size"),
        (writer.add_block_count, "num_hidden_layers"),
        (writer.add_feed_forward_length, "intermediate_size"),
        (writer.add_head_count, "num_attention_heads"),
        (writer.add_head_count_kv, "num_key_value_heads"),
        (writer.add_rope_freq_base, "rope_theta"),
        (writer.add_layer_norm_rms_eps, "rms_norm_eps"),
        (writer.add_vocab_size, "vocab_size"),
    ]:
        add(config[key])
    writer.add_tokenizer_model("none")  # It is given ids.
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    kind = gguf.GGMLQuantizationType.Q8_0 if quantized else gguf.GGMLQuantizationType.F16
    for name, weight in load_file(Path(folder, "model.safetensors")).items():
        weight, new_name = weight.astype(np.float32), names.get_name(name, try_suffixes=(".weight",))
        if count := heads.get(name.split(".")[-2]):  # llama.cpp turns neighbouring dimensions together.
            weight = weight.reshape(count, 2, -1, weight.shape[1]).swapaxes(1, 2).reshape(weight.shape)
        if weight.ndim == 1:
            writer.add_tensor(new_name, weight)
        else:
            writer.add_tensor(new_name, gguf.quantize(weight, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


class LlamaCpp:
    workloads = ("single", "prefill", "batch", "parallel", "long", "shared", "chat")

    def __init__(self, source, threads, quantized=False):
        """Takes a GGUF file, or a folder to convert."""
        with tempfile.NamedTemporaryFile(suffix=".gguf") as file:
            if Path(source).is_dir():
                converter = multiprocessing.Process(target=convert, args=(source, file.name, quantized))
                converter.start()
                converter.join()
                source = file.name
            c.llama_backend_init()
            model = c.llama_model_load_from_file(source.encode(), c.llama_model_default_params())
        self.vocab_size = c.llama_vocab_n_tokens(c.llama_model_get_vocab(model))

        def context(length, unified):
            settings = c.llama_context_default_params()
            settings.n_ctx, settings.n_batch, settings.n_seq_max, settings.kv_unified = (
                length,
                CONTEXT,
                SEQUENCES,
                unified,
            )
            settings.n_threads = settings.n_threads_batch = threads
            settings.flash_attn_type = c.LLAMA_FLASH_ATTN_TYPE_ENABLED
            return c.llama_init_from_model(model, settings)

        # One cache suits one prompt, which sequences then share. Separate prompts are faster in separate ones.
        self.shared, self.separate = context(CONTEXT, True), context(SEQUENCES * 512, False)
        self.batch = c.llama_batch_init(CONTEXT, 0, 1)

    def _decode(self, context, entries):
        """Each entry is (token, position, sequence, whether its logits are wanted)."""
        batch = self.batch
        batch.n_tokens = len(entries)
        for i, entry in enumerate(entries):
            batch.token[i], batch.pos[i], batch.seq_id[i][0], batch.logits[i] = entry
            batch.n_seq_id[i] = 1
        assert c.llama_decode(context, batch) == 0

    def run(self, prompts, params):
        context, n = self.shared if len(prompts) == 1 else self.separate, params.get("n", 1)
        sampler = c.llama_sampler_chain_init(c.llama_sampler_chain_default_params())
        steps = [c.llama_sampler_init_greedy()]
        if params["temperature"]:
            steps = [c.llama_sampler_init_temp(params["temperature"]), c.llama_sampler_init_top_p(params["top_p"], 1)]
            steps.append(c.llama_sampler_init_dist(0))
        for step in steps:
            c.llama_sampler_chain_add(sampler, step)
        memory = c.llama_get_memory(context)
        c.llama_memory_clear(memory, False)
        self._decode(
            context, [(t, at, s, at == len(ids) - 1) for s, ids in enumerate(prompts) for at, t in enumerate(ids)]
        )
        for sequence in range(1, n):
            c.llama_memory_seq_cp(memory, 0, sequence, -1, -1)
        lengths = list(map(len, prompts))
        rows, count = np.repeat(np.cumsum(lengths) - 1, n).tolist(), 0
        for new in range(params["max_tokens"]):
            tokens = [c.llama_sampler_sample(sampler, context, row) for row in rows]
            rows, count = range(len(tokens)), count + len(tokens)
            if new + 1 < params["max_tokens"]:
                self._decode(context, [(token, lengths[s // n] + new, s, True) for s, token in enumerate(tokens)])
        c.llama_sampler_free(sampler)
        return count

    def logprobs(self, ids):
        c.llama_memory_clear(c.llama_get_memory(self.shared), False)
        self._decode(self.shared, [(token, at, 0, True) for at, token in enumerate(ids)])
        logits = ctypes.cast(c.llama_get_logits(self.shared), ctypes.POINTER(ctypes.c_float))
        return log_softmax(np.ctypeslib.as_array(logits, (len(ids), self.vocab_size))[:-1])

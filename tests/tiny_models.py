"""Small random checkpoints, written by Transformers."""

import functools
import json
from pathlib import Path

import safetensors.torch
import tokenizers
import torch
import transformers

PROSE = Path(__file__).with_name("prose.txt").read_text()
BOS, EOS = 0, 1
TOKENS = 400
VOCAB_SIZE = TOKENS + 3  # Real output layers, too, have rows that stand for no token.
TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}[{{ message.role }}] {{ message.content }}{{ eos_token }}\n"
    "{% endfor %}{% if add_generation_prompt %}[assistant] {% endif %}"
)

SIZES = {
    "hidden_size": 60,
    "intermediate_size": 70,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "vocab_size": VOCAB_SIZE,
    "bos_token_id": BOS,
    "eos_token_id": EOS,
    "pad_token_id": None,
}


@functools.cache
def byte_level_tokenizer():
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=TOKENS, special_tokens=["<s>", "</s>"], initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator([PROSE, " cat cats" * 30], trainer)
    return tokenizer


def save_tokenizer(folder, tokenizer=None, template=TEMPLATE):
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer or byte_level_tokenizer(), bos_token="<s>", eos_token="</s>", chat_template=template
    ).save_pretrained(folder)


def model_class(config):
    """For a multimodal config, the wrapper and not its text model."""
    is_wrapper = hasattr(config, "text_config")
    return transformers.AutoModelForImageTextToText if is_wrapper else transformers.AutoModelForCausalLM


def _save(folder, config, dtype, **options):
    torch.manual_seed(0)
    model = model_class(config).from_config(config)
    with torch.no_grad():
        # As initialised, norms are ones and biases zeros, which would hide a mistake in either.
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter) * 0.25)
        for name, buffer in model.named_buffers():
            if name.endswith(("layer_scalar", "expert_bias")):
                buffer.add_(torch.randn_like(buffer) * 0.25)
    transformers.logging.disable_progress_bar()
    model.to(dtype).save_pretrained(folder, **options)
    save_tokenizer(folder)
    return folder


def add_pytorch_weights(folder, shards=1):
    """Saves the folder's tensors again, as Transformers 4 did without `safe_serialization`."""
    state = safetensors.torch.load_file(folder / "model.safetensors")
    if shards == 1:
        torch.save(state, folder / "pytorch_model.bin")
        return folder
    files = {name: f"pytorch_model-{i % shards + 1:05}-of-{shards:05}.bin" for i, name in enumerate(state)}
    for file in set(files.values()):
        torch.save({name: state[name] for name in state if files[name] == file}, folder / file)
    (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": files}))
    return folder


def save_llama(folder, **options):
    return save_family(folder, "llama", **options)


def save_family(folder, model_type, dtype=torch.bfloat16, max_shard_size="1GB", **overrides):
    config = transformers.AutoConfig.for_model(model_type, **SIZES | overrides)
    return _save(folder, config, dtype, max_shard_size=max_shard_size)


def save_gpt2(folder, dtype=torch.float32, **overrides):
    sizes = {"n_embd": 36, "n_head": 3, "n_layer": 2, "n_positions": 512, "vocab_size": VOCAB_SIZE}
    return _save(folder, transformers.GPT2Config(bos_token_id=BOS, eos_token_id=EOS, **{**sizes, **overrides}), dtype)


def save_sentencepiece(folder):
    """A Llama whose tokenizer, like Llama 2's, adds a BOS and a space."""
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(byte_fallback=True))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=TOKENS - 256, special_tokens=["<s>", "</s>"], show_progress=False
    )
    tokenizer.train_from_iterator([PROSE], trainer)
    data = json.loads(tokenizer.to_str())
    data["model"]["vocab"] |= {f"<0x{byte:02X}>": TOKENS - 256 + byte for byte in range(256)}
    tokenizer = tokenizers.Tokenizer.from_str(json.dumps(data | {"pre_tokenizer": None}))
    normalizers, decoders = tokenizers.normalizers, tokenizers.decoders
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", BOS)])
    save_tokenizer(save_llama(folder), tokenizer)
    return folder

"""Any decoder of Transformers', run on the engine's paged cache through its attention interface."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
import transformers

from oddsmith.backends.interface import AttentionShape, CacheShape, Span
from oddsmith.backends.torch.attention import Layout, Plan
from oddsmith.backends.torch.backend import TorchOps
from oddsmith.checkpoints.files import ModelFiles
from oddsmith.config import EngineArgs
from oddsmith.errors import ModelLoadError, first_line
from oddsmith.logprobs import Floats
from oddsmith.models.architecture import ModelSize

_ATTENTION = "oddsmith"
_TRIAL_TOKENS = 12


def _cannot_run(reason: str) -> ModelLoadError:
    return ModelLoadError(f"This model cannot run on the paged cache: {reason}. Choose one from docs/models.md.")


@contextmanager
def _in_one_line() -> Iterator[None]:
    try:
        yield
    except ModelLoadError:
        raise
    except Exception as error:  # A model's code can fail in any way.
        raise ModelLoadError(f"Transformers could not load or run this model: {first_line(error)}") from error


class TransformersSource:
    """The model's config, read without its weights."""

    def __init__(self, files: ModelFiles, args: EngineArgs) -> None:
        self._trust = bool(args.trust_remote_code)
        # A model's own code is not among the files that were fetched.
        self._place: dict[str, Any] = {"pretrained_model_name_or_path": files.folder}
        if self._trust and files.commit:
            self._place = {
                "pretrained_model_name_or_path": files.name,
                "revision": files.commit,
                "cache_dir": args.download_dir,
            }
        with _in_one_line():
            self._config = transformers.AutoConfig.from_pretrained(
                **self._place, trust_remote_code=self._trust, **args.hf_overrides or {}
            )
            with torch.device("meta"):
                shell = transformers.AutoModelForCausalLM.from_config(self._config, trust_remote_code=self._trust)
            self.size = _size(shell)

    def load(self, ops: TorchOps) -> "TransformersModel":
        with _in_one_line():
            model, report = transformers.AutoModelForCausalLM.from_pretrained(
                **self._place,
                config=self._config,
                dtype=ops.dtype,
                attn_implementation="eager",
                use_safetensors=True,
                trust_remote_code=self._trust,
                output_loading_info=True,
            )
            if missing := sorted(report["missing_keys"]):  # Transformers would make them up.
                raise ModelLoadError(
                    f"The weights lack {missing[0]}, which config.json calls for. Download them again."
                )
            return TransformersModel(model.to(ops.device).requires_grad_(False), ops, self.size)


def _size(model: Any) -> ModelSize:
    config = model.config.get_text_config()
    if not model.is_backend_compatible():
        raise _cannot_run(f"{type(model).__name__} does not support Transformers' attention interface")
    if others := set(getattr(config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}:
        raise _cannot_run(f"it has layers of the type {min(others)}")
    if any(f"'{kind}'" in str(getattr(config, "rope_parameters", "")) for kind in ("dynamic", "longrope")):
        raise _cannot_run("its rotary scaling changes with the longest text in a batch")
    heads, (vocab_size, hidden_size) = config.num_attention_heads, model.get_output_embeddings().weight.shape
    kv_heads = getattr(config, "num_key_value_heads", None) or heads
    cache = CacheShape(
        config.num_hidden_layers, kv_heads, getattr(config, "head_dim", None) or config.hidden_size // heads
    )
    return ModelSize(vocab_size, hidden_size, config.max_position_embeddings, cache, model.num_parameters())


class TransformersModel:
    def __init__(self, model: Any, ops: TorchOps, size: ModelSize) -> None:
        self._model, self._body, self._ops, self._size = model, model.get_decoder(), ops, size
        self._config = model.config.get_text_config()
        tokens = [(7 * i + 3) % size.vocab_size for i in range(_TRIAL_TOKENS)]
        expected = model(torch.tensor([tokens], device=ops.device), use_cache=False).logits[0].float().cpu()
        transformers.AttentionInterface.register(_ATTENTION, _paged_attention)
        model.set_attn_implementation(_ATTENTION)
        self._check_against(tokens, expected)

    def _check_against(self, tokens: list[int], expected: torch.Tensor) -> None:
        """A model that mixes tokens outside the interface would be quietly wrong, so two sequences are tried."""
        cache, half = self._ops.new_cache(self._size.cache, 2), len(tokens) // 2
        self.hidden_states(tokens[:half], [Span(0, half, [1])], cache)
        hidden = self.hidden_states(
            tokens[::-1] + tokens[half:], [Span(0, len(tokens), [0]), Span(half, half, [1])], cache
        )
        error = (torch.from_numpy(self.logits(hidden[-half:])) - expected[half:]).abs().max()
        lossy = min(self._ops.dtype.itemsize, cache.dtype.itemsize) < 4
        if not error <= (0.1 if lossy else 1e-3) * expected.abs().max():
            raise _cannot_run(f"its logits there differ from Transformers' own by {error:.2g}")

    def hidden_states(self, token_ids: list[int], spans: Sequence[Span], cache: Any) -> Floats:
        layout = Layout(spans, self._ops.device)
        self._output = self._body(
            input_ids=layout.tensor([token_ids]),
            position_ids=layout.positions[None],
            use_cache=False,
            paged=lambda *inputs, **options: self._attend(layout, cache, *inputs, **options),
        )
        return self._ops.to_numpy(self._output.last_hidden_state[0])

    def _attend(self, layout: Layout, cache: Any, layer: int, q: Any, k: Any, v: Any, **options: Any) -> Any:
        if options.get("s_aux") is not None:
            raise _cannot_run("it has attention sinks")
        # Some models leave the window to their mask, and do not name it here.
        kinds = getattr(self._config, "layer_types", None)
        slides = kinds[layer] == "sliding_attention" if kinds else getattr(self._config, "use_sliding_window", True)
        window = options.get("sliding_window") or (getattr(self._config, "sliding_window", None) if slides else None)
        scale = options.get("scaling") or q.shape[3] ** -0.5
        shape = AttentionShape(
            q.shape[1], k.shape[1], q.shape[3], scale, window=window, soft_cap=options.get("softcap")
        )
        q, k, v = (heads[0].transpose(0, 1) for heads in (q, k, v))
        if not k.shape[1:] == v.shape[1:] == cache.shape[3:]:
            raise _cannot_run("its keys and values do not have the shape that config.json gives")
        return self._ops.attend(q, k, v, Plan(shape, layout), cache[layer])[None]

    def logits(self, hidden_states: Floats) -> Floats:
        """Families scale or cap their logits in their own `forward`. So that is run, on a body that only hands over."""
        given = type(self._output)(last_hidden_state=self._ops.from_numpy(hidden_states)[None])
        ids = torch.zeros((1, len(hidden_states)), dtype=torch.long, device=self._ops.device)
        with mock.patch.object(self._body, "forward", return_value=given):
            return self._ops.to_numpy(self._model(ids, use_cache=False).logits[0])


def _paged_attention(module: Any, query: Any, key: Any, value: Any, attention_mask: Any, **options: Any) -> Any:
    return options.pop("paged")(module.layer_idx, query, key, value, **options), None

"""Any decoder of Transformers', run on the engine's paged cache through its attention interface."""

import copy
import functools
import math
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeAlias

import torch
import transformers
from torch import Tensor

from oddsmith.backends.interface import AttentionShape, Backend, Batch, Span
from oddsmith.backends.paging import BLOCK_SIZE, CacheLayout, Formats, KVPages, lay_out
from oddsmith.backends.torch.backend import TorchBackend, as_tensor
from oddsmith.backends.torch.step import TorchStep
from oddsmith.backends.weights import are_copies
from oddsmith.base.json_data import JsonObject
from oddsmith.checkpoints.files import ModelFiles
from oddsmith.checkpoints.overlay import Parameters, Weights, as_weight
from oddsmith.config import EngineArgs
from oddsmith.errors import ModelLoadError, first_line
from oddsmith.models.architecture import ModelSize

_PreTrainedModel: TypeAlias = Any
_ATTENTION = "oddsmith"
_TRIAL_TOKENS = 12
# Keys of a config that saving or training changes, and that no result depends on.
_BOOKKEEPING = ("_name_or_path", "dtype", "transformers_version", "use_cache")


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


class TransformersFiles:
    """The model's config, read without its weights."""

    def __init__(self, files: ModelFiles, args: EngineArgs) -> None:
        self._trust = bool(args.trust_remote_code)
        # A model's own code is not among the files that were fetched.
        self._place: JsonObject = {"pretrained_model_name_or_path": files.folder}
        if self._trust and files.commit:
            self._place = {
                "pretrained_model_name_or_path": files.name,
                "revision": files.commit,
                "cache_dir": args.download_dir,
                "token": files.token,
            }
        with _in_one_line():
            self._config = transformers.AutoConfig.from_pretrained(
                **self._place, trust_remote_code=self._trust, **args.hf_overrides or {}
            )

    def size(self) -> ModelSize:
        with _in_one_line():
            with torch.device("meta"):
                shell = transformers.AutoModelForCausalLM.from_config(self._config, trust_remote_code=self._trust)
            return _size(shell)

    def are_alike(self, *configs: JsonObject) -> bool:
        """As this model's class reads them, so no other code runs."""
        with _in_one_line():
            one, other = (type(self._config).from_dict(copy.deepcopy(config)).to_dict() for config in configs)
        differing = {key for key in one | other if one.get(key) != other.get(key)}
        return all(key in _BOOKKEEPING or key.endswith("_token_id") for key in differing)

    def load(self, backend: Backend, size: ModelSize, weights: Weights) -> tuple["TransformersModel", Parameters]:
        assert isinstance(backend, TorchBackend)
        with _in_one_line():
            model, report = transformers.AutoModelForCausalLM.from_pretrained(
                **self._place,
                config=self._config,
                dtype=backend.dtype,
                attn_implementation="eager",
                experts_implementation="eager",  # The grouped product takes only some widths.
                use_safetensors=True,
                trust_remote_code=self._trust,
                output_loading_info=True,
            )
            if missing := sorted(report["missing_keys"]):  # Transformers would make them up.
                raise ModelLoadError(
                    f"The weights lack {missing[0]}, which config.json calls for. Download them again."
                )
            for parameter in model.parameters():
                # Transformers maps the file, which a trainer may write over, and whose alignment would move bits.
                parameter.data = parameter.data.to(backend.device, copy=True)
            model = model.to(backend.device).requires_grad_(False)
            parameters = _parameters(model)
            _replace_tensors(model, weights, parameters)
            return TransformersModel(model, backend, size), parameters


def _parameters(model: _PreTrainedModel) -> Parameters:
    state = model.state_dict(keep_vars=True)
    sharing: dict[int, tuple[str, ...]] = defaultdict(tuple)
    for name, tensor in state.items():
        sharing[id(tensor)] += (name,)
    shapes = {name: tuple(tensor.shape) for name, tensor in state.items()}
    return Parameters(shapes, tied=[names for names in sharing.values() if len(names) > 1])


def _replace_tensors(model: _PreTrainedModel, weights: Weights, parameters: Parameters) -> None:
    for names in parameters.tied:
        given = [as_weight(weights.replaced[name]) for name in names if name in weights.replaced]
        if not all(are_copies(given[0], other) for other in given):
            raise ModelLoadError(f"{' and '.join(names)} are tied, and the update has different values for them.")
    state = model.state_dict()
    for name, tensor in weights.replaced.items():
        state[name].copy_(as_tensor(as_weight(tensor)))


def _size(model: _PreTrainedModel) -> ModelSize:
    config = model.config.get_text_config()
    if not model.is_backend_compatible():
        raise _cannot_run(f"{type(model).__name__} does not support Transformers' attention interface")
    if others := set(getattr(config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}:
        raise _cannot_run(f"it has layers of the type {min(others)}")
    if any(f"'{kind}'" in str(getattr(config, "rope_parameters", "")) for kind in ("dynamic", "longrope")):
        raise _cannot_run("its rotary scaling changes with the longest text in a batch")
    heads, (vocab_size, hidden_size) = config.num_attention_heads, model.get_output_embeddings().weight.shape
    kv_heads = getattr(config, "num_key_value_heads", None) or heads
    pages = KVPages(kv_heads, getattr(config, "head_dim", None) or config.hidden_size // heads)
    cache = CacheLayout((pages,) * config.num_hidden_layers, hidden_size)
    return ModelSize(vocab_size, config.max_position_embeddings, cache, model.num_parameters())


class _StandInBody:
    """It has no way back to the model, whose weights are then freed without a collection."""

    output: Any = None

    def __call__(self, *inputs: object, **options: object) -> Any:
        return self.output


class TransformersModel:
    def __init__(self, model: _PreTrainedModel, backend: TorchBackend, size: ModelSize) -> None:
        self._model, self._backend, self._config = model, backend, model.config.get_text_config()
        backend.captures_graphs = False  # A model's own code may do anything.
        self._attention = functools.cache(backend.attention)
        tokens = [(7 * i + 3) % size.vocab_size for i in range(_TRIAL_TOKENS)]
        expected = model(torch.tensor([tokens], device=backend.device), use_cache=False).logits[0].float()
        transformers.AttentionInterface.register(_ATTENTION, _paged_attention)
        model.set_attn_implementation(_ATTENTION)

        # Families scale or cap their logits in the model's own `forward`. So `logits` runs that, and the body
        # inside it only hands over hidden states that it is given.
        body = model.get_decoder()
        self._run_body = body.forward
        body.forward = self._body = _StandInBody()
        self._check_against(tokens, expected, size.cache)

    def _check_against(self, tokens: list[int], expected: Tensor, layout: CacheLayout) -> None:
        """A model that mixes tokens outside the interface would be quietly wrong, so two sequences are tried."""
        formats = Formats(self._backend.cache_dtype.itemsize, self._backend.dtype.itemsize, 1)
        executor, half = self._backend.executor(self, lay_out(layout, formats, slides=False), 2), len(tokens) // 2
        other_slots, slots = list(range(len(tokens))), list(range(BLOCK_SIZE, BLOCK_SIZE + len(tokens)))
        executor.forward(Batch(tokens[:half], slots[:half], [Span(0, half, [1])]))
        spans = [Span(0, len(tokens), [0]), Span(half, half, [1])]
        executor.forward(Batch(tokens[::-1] + tokens[half:], other_slots + slots[half:], spans))
        error = (torch.stack(list(executor.logits(slots[half:]))) - expected[half:]).abs().max()
        lossy = min(self._backend.dtype.itemsize, self._backend.cache_dtype.itemsize) < 4
        if not error <= (0.1 if lossy else 1e-3) * expected.abs().max():
            raise _cannot_run(f"its logits there differ from Transformers' own by {error:.2g}")

    def hidden_states(self, step: TorchStep) -> Tensor:
        self._body.output = self._run_body(
            input_ids=step.token_ids[None],
            position_ids=step.positions[None],
            use_cache=False,
            paged=functools.partial(self._attend, step),
        )
        hidden: Tensor = self._body.output.last_hidden_state[0]
        return hidden

    def _window(self, layer: int, named: int | None) -> int | None:
        """Some models leave the window to their mask, and do not name it to the attention function."""
        kinds = getattr(self._config, "layer_types", None)
        slides = kinds[layer] == "sliding_attention" if kinds else getattr(self._config, "use_sliding_window", True)
        return named or (getattr(self._config, "sliding_window", None) if slides else None)

    def _attend(self, step: TorchStep, layer: int, qkv: tuple[Tensor, ...], options: JsonObject) -> Tensor:
        if options.get("s_aux") is not None:
            raise _cannot_run("it has attention sinks")
        queries, keys, values = (heads[0].transpose(0, 1) for heads in qkv)
        if not keys.shape[1:] == values.shape[1:] == step.cache.layers[layer].keys.shape[2:]:
            raise _cannot_run("its keys and values do not have the shape that config.json gives")
        _, query_heads, head_dim = queries.shape
        shape = AttentionShape(
            query_heads,
            keys.shape[1],
            head_dim,
            scale=options.get("scaling") or 1 / math.sqrt(head_dim),
            window=self._window(layer, options.get("sliding_window")),
            soft_cap=options.get("softcap"),
        )
        attention = self._attention(shape, layer)
        attention.store(keys, values, step)
        return attention.attend(queries, step)[None]

    def logits(self, hidden_states: Tensor) -> Tensor:
        self._body.output = type(self._body.output)(last_hidden_state=hidden_states[None])
        ids = torch.zeros((1, len(hidden_states)), dtype=torch.long, device=hidden_states.device)
        logits: Tensor = self._model(ids, use_cache=False).logits[0]
        return logits


def _paged_attention(
    module: torch.nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: None, **options: Any
) -> tuple[Tensor, None]:
    return options.pop("paged")(module.layer_idx, (query, key, value), options), None

"""A model in a backend's memory, whose weights can be replaced."""

from typing import NamedTuple

from oddsmith.backends.choice import create_backend
from oddsmith.backends.interface import Backend, Network
from oddsmith.checkpoints.overlay import Parameters, Weights, as_weight
from oddsmith.engine.resolve import EngineConfig
from oddsmith.engine.runner import Runner
from oddsmith.engine.weight_stores import require_memory
from oddsmith.models.adapter_sites import AdapterSites


class _Loaded(NamedTuple):
    backend: Backend
    sites: AdapterSites | None
    network: Network
    parameters: Parameters
    weights: Weights


class LoadedModel:
    def __init__(self, config: EngineConfig, weights: Weights) -> None:
        self._config = config
        self.draft = LoadedModel(config.draft, Weights()) if config.draft else None
        """The smaller model that guesses for it, which no update touches."""
        self._loaded = self._load(weights)
        self._runner: Runner | None = None

    @property
    def backend(self) -> Backend:
        return self._loaded.backend

    @property
    def parameters(self) -> Parameters:
        return self._loaded.parameters

    @property
    def weights(self) -> Weights:
        return self._loaded.weights

    def runner(self) -> Runner:
        if self._runner is None:
            config, (backend, sites, network, _, _) = self._config, self._loaded
            executor = backend.executor(network, config.paging, config.num_blocks)
            self._runner = Runner(executor, backend.sampler, config.vocab_size, config.num_blocks, sites)
        return self._runner

    def replace_weights(self, weights: Weights) -> None:
        """The new ones load as a fresh engine's would, beside the old, which stay if that fails or is interrupted.

        The cache goes first, since on a GPU it has nearly all the room. So either way, a new core must follow.
        """
        runner, self._runner = self._runner, None
        if runner:
            runner.close()
        if not self._config.backend.on_cuda:
            stored = sum(as_weight(tensor).data.nbytes for tensor in set(weights.replaced.values()))
            require_memory(self._config.backend.weight_bytes(self._config.model.size.weights, stored))
        self._loaded = self._load(weights)

    def _load(self, weights: Weights) -> _Loaded:
        backend = create_backend(self._config.backend, beside=self.draft.backend if self.draft else None)
        sites = AdapterSites(backend.adapters) if self._config.args.enable_lora else None
        return _Loaded(backend, sites, *self._config.model.load(backend, self._config.args, weights, sites), weights)

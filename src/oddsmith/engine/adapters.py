"""Which adapter each row of a step has, and how adapters reach an engine process."""

from collections import OrderedDict, defaultdict
from collections.abc import Sequence
from weakref import WeakKeyDictionary

from oddsmith.backends.interface import LoadedAdapter
from oddsmith.models.adapter import Adapter
from oddsmith.models.adapter_sites import AdapterSites


class AdapterSelector:
    """An adapter stays loaded for as long as anything refers to it."""

    def __init__(self, sites: AdapterSites) -> None:
        self._sites, self._base = sites, sites.load({})
        self._loaded = WeakKeyDictionary[Adapter, LoadedAdapter]()

    def select(self, by_row: Sequence[Adapter | None]) -> None:
        rows: dict[Adapter | None, list[int]] = defaultdict(list)
        if any(by_row):
            for row, adapter in enumerate(by_row):
                rows[adapter].append(row)
        self._sites.select([(self._load(adapter), own) for adapter, own in rows.items()])

    def _load(self, adapter: Adapter | None) -> LoadedAdapter:
        if adapter is None:
            return self._base
        if adapter not in self._loaded:
            self._loaded[adapter] = self._sites.load(adapter.factors)
        return self._loaded[adapter]


class SentAdapters:
    """The latest adapters to cross the pipe. Both ends note the same ones in the same order, so they agree."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._by_digest: OrderedDict[str, Adapter] = OrderedDict()

    def shortened(self, adapter: Adapter) -> Adapter | str:
        """What to send: only its digest, if the other end has it."""
        is_known = adapter.digest in self._by_digest
        self._note(adapter)
        return adapter.digest if is_known else adapter

    def restored(self, sent: Adapter | str) -> Adapter:
        adapter = self._by_digest[sent] if isinstance(sent, str) else sent
        self._note(adapter)
        return adapter

    def _note(self, adapter: Adapter) -> None:
        self._by_digest[adapter.digest] = adapter
        self._by_digest.move_to_end(adapter.digest)
        if len(self._by_digest) > self._capacity:
            self._by_digest.popitem(last=False)

"""Prometheus metrics, under vLLM's names."""

import time
from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from oddsmith.base.json_data import JsonObject
from oddsmith.engine.supervisor import Supervisor
from oddsmith.outputs import RequestOutput

_LABELS = ["model_name", "engine"]
_SECONDS = [round(step * 10.0**power, 3) for power in range(-3, 3) for step in (1, 2, 5)]
_TOKENS = [step * 10**power for power in range(6) for step in (1, 2, 5)]
_COUNTERS = {
    "prompt_tokens": "Prompt tokens taken.",
    "generation_tokens": "Tokens returned.",
    "prefix_cache_queries": "Prompt tokens looked up in the prefix cache.",
    "prefix_cache_hits": "Prompt tokens found there.",
}
_HISTOGRAMS = {
    "time_to_first_token_seconds": "From arrival to the first token.",
    "inter_token_latency_seconds": "Between the chunks of a stream.",
    "e2e_request_latency_seconds": "From arrival to the end.",
    "request_time_per_output_token_seconds": "A request's mean time for each token after the first.",
    "request_queue_time_seconds": "From arrival to the first step.",
    "request_prefill_time_seconds": "From the first step to the first token.",
    "request_decode_time_seconds": "From the first token to the end.",
    "request_prompt_tokens": "The length of a prompt.",
    "request_generation_tokens": "The tokens returned for a prompt.",
}


class Metrics(Collector):
    def __init__(self, supervisor: Supervisor, model_name: str) -> None:
        self._supervisor, self._labels, self._registry = supervisor, [model_name, "0"], CollectorRegistry()
        self._registry.register(self)
        common: JsonObject = {"labelnames": _LABELS, "registry": self._registry}
        self.counters = {
            name: Counter(f"oddsmith:{name}", text, **common).labels(*self._labels) for name, text in _COUNTERS.items()
        }
        self.histograms = {
            name: Histogram(
                f"oddsmith:{name}", text, buckets=_SECONDS if name.endswith("seconds") else _TOKENS, **common
            ).labels(*self._labels)
            for name, text in _HISTOGRAMS.items()
        }
        self._endings = Counter(
            "oddsmith:request_success", "Outputs ended.", [*_LABELS, "finished_reason"], registry=self._registry
        )

    def count_ending(self, reason: str) -> None:
        self._endings.labels(*self._labels, reason).inc()

    def collect(self) -> Iterator[Metric]:
        stats = self._supervisor.stats
        for family, name, text, value in [
            (GaugeMetricFamily, "num_requests_running", "Requests that hold cache blocks.", stats.num_running_requests),
            (GaugeMetricFamily, "num_requests_waiting", "Requests in the queue.", stats.num_waiting_requests),
            (
                GaugeMetricFamily,
                "kv_cache_usage_perc",
                "The share of blocks held, 0 to 1.",
                stats.num_held_blocks / stats.num_blocks,
            ),
            (CounterMetricFamily, "num_preemptions", "Sequences preempted.", stats.num_preemptions),
            (CounterMetricFamily, "engine_restarts", "Engine processes replaced.", self._supervisor.restarts),
        ]:
            metric = family(f"oddsmith:{name}", text, labels=_LABELS)
            metric.add_metric(self._labels, value)
            yield metric

    def text(self) -> bytes:
        return generate_latest(self._registry)


class Meter:
    """Follows the outputs for one prompt."""

    def __init__(self, metrics: Metrics) -> None:
        self._metrics = metrics
        self._last: float | None = None
        self._lengths: dict[int, int] = {}
        self.finished = False

    def observe(self, output: RequestOutput) -> None:
        counters, histograms, now = self._metrics.counters, self._metrics.histograms, time.monotonic()
        if self._last is None:
            counters["prompt_tokens"].inc(len(output.prompt_token_ids))
            counters["prefix_cache_queries"].inc(len(output.prompt_token_ids))
            counters["prefix_cache_hits"].inc(output.num_cached_tokens)
        else:
            histograms["inter_token_latency_seconds"].observe(now - self._last)
        self._last, self.finished = now, output.finished
        for new in output.outputs:
            self._lengths[new.index] = self._lengths.get(new.index, 0) + len(new.token_ids)
            counters["generation_tokens"].inc(len(new.token_ids))
            if new.finish_reason:
                self._metrics.count_ending(new.finish_reason)
        if output.finished:
            for name, value in self._totals(output):
                histograms[name].observe(value)

    def _totals(self, output: RequestOutput) -> Iterator[tuple[str, float]]:
        yield "request_prompt_tokens", len(output.prompt_token_ids)
        yield "request_generation_tokens", sum(self._lengths.values())
        if not (times := output.metrics):
            return
        for name, start, end in [
            ("e2e_request_latency_seconds", times.arrival_time, times.finished_time),
            ("time_to_first_token_seconds", times.arrival_time, times.first_token_time),
            ("request_queue_time_seconds", times.arrival_time, times.first_scheduled_time),
            ("request_prefill_time_seconds", times.first_scheduled_time, times.first_token_time),
            ("request_decode_time_seconds", times.first_token_time, times.finished_time),
        ]:
            if start and end:
                yield name, end - start
        if (gaps := max(self._lengths.values(), default=0) - 1) > 0 and times.first_token_time and times.finished_time:
            yield "request_time_per_output_token_seconds", (times.finished_time - times.first_token_time) / gaps

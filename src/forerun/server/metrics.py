"""Exports metrics for Prometheus, under vLLM's names with our prefix."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from forerun.engine import TOTALS, Engine, Request

SECONDS = [digit * 10.0**power for power in range(-3, 3) for digit in (1, 2.5, 5)]
TOKENS = [digit * 10**power for power in range(5) for digit in (1, 2, 5)]
HISTOGRAMS = {
    "time_to_first_token_seconds": SECONDS,
    "request_time_per_output_token_seconds": SECONDS,
    "e2e_request_latency_seconds": SECONDS,
    "request_prompt_tokens": TOKENS,
    "request_generation_tokens": TOKENS,
}


class Metrics(Collector):
    def __init__(self, engine: Engine, model: str) -> None:
        self._engine, self._model, self.registry = engine, model, CollectorRegistry()
        self.registry.register(self)
        self._histograms = [
            Histogram(
                f"forerun:{name}", name, ["model_name"], registry=self.registry, buckets=buckets
            ).labels(model)
            for name, buckets in HISTOGRAMS.items()
        ]
        labels = ["model_name", "finished_reason"]
        self._ended = Counter("forerun:request_success", "samples", labels, registry=self.registry)

    def collect(self) -> Iterator[Metric]:
        values = self._engine.metrics()
        values["prefix_cache_queries"] = values["prompt_tokens"]
        for name, value in values.items():
            is_total = name in (*TOTALS, "num_preemptions", "prefix_cache_queries")
            kind = CounterMetricFamily if is_total else GaugeMetricFamily
            family = kind(f"forerun:{name}", name, labels=["model_name"])
            family.add_metric([self._model], value)
            yield family

    def observe(self, request: Request) -> None:
        """Counts a request that has ended."""
        for completion in request.completions:
            self._ended.labels(self._model, completion.finish_reason).inc()
        times, longest = request.metrics, max(len(each.token_ids) for each in request.completions)
        values = [
            times.first_token_latency,
            (times.last_token_ts - times.first_token_ts) / (longest - 1) if longest > 1 else None,
            times.last_token_ts - times.queued_ts,
            len(request.prompt.tokens),
            times.num_generation_tokens,
        ]
        for histogram, value in zip(self._histograms, values, strict=True):
            if longest and value is not None:
                histogram.observe(value)

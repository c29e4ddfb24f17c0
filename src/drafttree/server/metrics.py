"""What `/metrics` reports."""

from collections.abc import Iterator, Sequence

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from drafttree.engine.loop import Occupancy
from drafttree.params import Stats

SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 50, 100, 250, 1000)
TOTALS = {
    "prompt_tokens": "Tokens of prompts.",
    "cached_tokens": "Tokens of prompts that came from the prefix cache.",
    "decode_tokens": "Generated tokens, after each answer's first.",
    "decode_passes": "Passes of the target, counted for each answer in them.",
    "drafted_tokens": "Draft nodes that the target verified.",
    "accepted_tokens": "Draft nodes that the target accepted.",
}


class Metrics:
    def __init__(self) -> None:
        self._registry = registry = CollectorRegistry()
        self._occupancy: Sequence[Occupancy] = ()
        ProcessCollector(registry=registry)
        registry.register(self)

        def histogram(name: str, meaning: str, buckets: Sequence[float] = SECONDS) -> Histogram:
            return Histogram(f"drafttree_{name}", meaning, buckets=buckets, registry=registry)

        self.requests = Counter(
            "drafttree_requests", "Requests to generate or tokenize.", ["status"], registry=registry
        )
        self.first_token = histogram("first_token_seconds", "From a request's arrival to its first token.")
        self.latency = histogram("request_seconds", "From a request's arrival to its end.")
        self._per_token = histogram("token_seconds", "An answer's mean time per token, after the first.")
        self._tree = histogram("tree_nodes", "An answer's mean draft nodes per pass.", (0, 0.5, 1, 2, 4, 8, 16, 32, 64))
        self._per_pass = histogram(
            "tokens_per_pass", "An answer's mean tokens per pass.", (1, 1.25, 1.5, 2, 3, 4, 6, 8)
        )
        self._totals = {name: Counter(f"drafttree_{name}", text, registry=registry) for name, text in TOTALS.items()}

    def finish(self, stats: Stats) -> None:
        for name, counter in self._totals.items():
            counter.inc(getattr(stats, name))
        if stats.decode_passes:
            self._per_token.observe(stats.decode_seconds / stats.decode_tokens)
            self._tree.observe(stats.drafted_tokens / stats.decode_passes)
            self._per_pass.observe(stats.tokens_per_pass)

    def collect(self) -> Iterator[Metric]:
        def total(name: str) -> int:
            return sum(getattr(replica, name) for replica in self._occupancy)

        yield GaugeMetricFamily("drafttree_replicas", "Replicas that answered.", len(self._occupancy))
        yield GaugeMetricFamily("drafttree_running", "Answers being generated.", total("running"))
        yield GaugeMetricFamily("drafttree_waiting", "Answers in the queue.", total("waiting"))
        yield CounterMetricFamily("drafttree_preemptions", "Answers sent back to the queue.", total("preemptions"))
        pages = GaugeMetricFamily("drafttree_cache_pages", "Pages of 32 tokens, of both models.", labels=["state"])
        for state, name in (("used", "used_pages"), ("idle", "idle_pages"), ("limit", "most_pages")):
            pages.add_metric([state], total(name))
        yield pages

    def render(self, occupancy: Sequence[Occupancy]) -> bytes:
        self._occupancy = occupancy
        return generate_latest(self._registry)

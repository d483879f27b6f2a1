"""GET /metrics, in Prometheus's format."""

from collections.abc import Callable

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from narrowcast.serve.reply import Usage
from narrowcast.serve.worker import Worker

_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300)


class Metrics:
    def __init__(self, worker: Worker, open_requests: Callable[[], int]) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.requests = Counter(
            "narrowcast_requests", "Ended requests; 499 is a hang-up", ("route", "status"), registry=registry
        )
        self.first_token, self.duration = (
            Histogram(f"narrowcast_{name}_seconds", meaning, registry=registry, buckets=_SECONDS)
            for name, meaning in (("time_to_first_token", "From a request's arrival"), ("request", "Of whole answers"))
        )
        self._tokens = [
            Counter(f"narrowcast_{name}_tokens", f"Tokens of {meaning}", registry=registry)
            for name, meaning in (
                ("prompt", "prompts"),
                ("cached", "prompts that the cache had"),
                ("generation", "answers"),
                ("reasoning", "answers that were reasoning"),
            )
        ]
        gauges: dict[tuple[str, str], Callable[[], float]] = {
            ("requests_open", "Requests that run or wait"): open_requests,
            ("answers_open", "Answers that run or wait"): lambda: worker.jobs,
            ("answers_batched", "Answers in a running batch"): lambda: _batched(worker),
            ("cache_usage_ratio", "The share of the cache in use, with texts kept for reuse"): lambda: _used(worker),
        }
        for (name, meaning), read in gauges.items():
            Gauge(f"narrowcast_{name}", meaning, registry=registry).set_function(read)

    def count(self, usage: Usage) -> None:
        for counter, tokens in zip(self._tokens, usage, strict=True):
            counter.inc(tokens)


def _batched(worker: Worker) -> int:
    return sum(len(each.fast.scheduler.running) for each in list(worker.engines.values()) if each.fast)


def _used(worker: Worker) -> float:
    pools = [pool for each in list(worker.engines.values()) if each.fast for pool in each.fast.cache.pools.values()]
    return max((1 - len(pool.free) / pool.size for pool in pools if pool.size), default=0.0)

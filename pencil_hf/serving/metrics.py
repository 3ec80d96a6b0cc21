"""What /metrics gives Prometheus."""

from functools import partial

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from .exchange import Exchange
from .worker import Worker

SECONDS = [0.01 * 2**power for power in range(18)]
TOKENS = [2**power for power in range(6, 21)]


class Metrics:
    def __init__(self, worker: Worker) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        counter = partial(Counter, namespace="pencil", registry=registry)
        gauge = partial(Gauge, namespace="pencil", registry=registry)
        histogram = partial(Histogram, namespace="pencil", registry=registry)
        self.requests = counter("requests", "Requests for completions. 499: the client left.", ["status"])
        self.prompt_tokens = counter("prompt_tokens", "Tokens in the prompts of ended requests.")
        self.generated_tokens = counter("generated_tokens", "Tokens generated for ended requests, erased or not.")
        self.reductions = counter("reductions", "Thoughts erased in ended requests.")
        self.choices = counter("choices", "Runs of ended requests, by why they stopped.", ["stop_reason"])
        self.seconds = histogram("request_seconds", "From a request's start to its last token.", buckets=SECONDS)
        self.peak_context = histogram("peak_context_tokens", "Each run's longest live context.", buckets=TOKENS)
        gauge("runs", "Runs that are generating or waiting.").set_function(lambda: len(worker.jobs))
        is_up = gauge("replica_up", "Whether a remote engine is in use.", ["url"])
        for replica in getattr(worker.engine, "replicas", ()):
            is_up.labels(replica.url).set_function(partial(getattr, replica, "is_up"))

    def observe(self, exchange: Exchange, seconds: float) -> None:
        self.seconds.observe(seconds)
        self.prompt_tokens.inc(exchange.plan.prompt_tokens)
        for index, job in enumerate(exchange.jobs):
            run, reply = job.sequence, exchange.replies.get(index)
            self.generated_tokens.inc(run.generated_tokens)
            self.reductions.inc(run.reductions)
            self.peak_context.observe(run.peak_context)
            self.choices.labels((reply and reply.stop_reason) or run.stop_reason or "abort").inc()

"""The server's Prometheus metrics."""

import time

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from starlette.types import Message, Send

from forgedeploy.serving.schema import ERROR_DESCRIPTIONS

_LATENCY_BUCKETS_SECONDS = (0.001, 0.0025, *Histogram.DEFAULT_BUCKETS[:-1], 30, 60)


class Metrics:
    """The collectors of one application, in a separate registry."""

    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.in_flight = Gauge(
            "forgedeploy_requests_in_flight", "Requests uploading, waiting or running", registry=registry
        )
        self.verdicts = Counter("forgedeploy_verdicts", "Images by verdict", ["forged"], registry=registry)
        self.requests = Counter("forgedeploy_requests", "Uploads by status code", ["status"], registry=registry)
        self._latency = Histogram(
            "forgedeploy_request_seconds",
            "Upload latency in seconds",
            buckets=_LATENCY_BUCKETS_SECONDS,
            registry=registry,
        )
        # Export each series as 0 from the start, because `increase()` ignores a series' first sample.
        for status_code in (200, 422, 500, *ERROR_DESCRIPTIONS):
            self.requests.labels(status_code)
        for verdict in ("true", "false", "none"):
            self.verdicts.labels(verdict)

    def wrap_send(self, send: Send) -> Send:
        """Return a wrapper of `send` that records the status code and the latency when the response starts."""
        start_time = time.perf_counter()

        async def send_with_metrics(message: Message) -> None:
            if message["type"] == "http.response.start":
                self.requests.labels(message["status"]).inc()
                self._latency.observe(time.perf_counter() - start_time)
            await send(message)

        return send_with_metrics

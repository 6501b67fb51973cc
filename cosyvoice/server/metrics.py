"""Prometheus metrics, in a registry of the server's own."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily

from cosyvoice.api.results import Chunk
from cosyvoice.engine.engine import Engine
from cosyvoice.engine.stages import StageClock
from cosyvoice.errors import BusyError, InputError

_SECONDS = (0.05, 0.1, 0.15, 0.2, 0.3, 0.5, 0.75, 1, 1.5, 2.5, 5, 10, 30)
_FACTORS = (0.02, 0.05, 0.1, 0.2, 0.35, 0.5, 0.75, 1, 1.5, 2.5, 5, 10)
_SIZES = (1, 2, 4, 8, 16, 32, 64)


class _StageCollector:
    def __init__(self, clock: StageClock) -> None:
        self._clock = clock

    def collect(self) -> Iterator[CounterMetricFamily]:
        family = CounterMetricFamily("cosyvoice_busy_seconds", "Time that a stage was at work.", labels=["stage"])
        for stage, seconds in self._clock.seconds().items():
            family.add_metric([stage], seconds)
        yield family


class Metrics:
    def __init__(self, engine: Engine, connections: Callable[[], int]) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        registry.register(_StageCollector(engine.clock))

        def histogram(name: str, meaning: str, buckets: tuple[float, ...], *labels: str) -> Histogram:
            return Histogram(name, meaning, labels, "cosyvoice", registry=registry, buckets=buckets)

        def gauge(name: str, meaning: str, read: Callable[[], float]) -> None:
            Gauge(name, meaning, (), "cosyvoice", registry=registry).set_function(read)

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(name, meaning, labels, "cosyvoice", registry=registry)

        self._first_audio = histogram("first_audio_seconds", "From a request to its first audio.", _SECONDS, "via")
        self._factor = histogram("real_time_factor", "Seconds taken for each second of audio.", _FACTORS, "via")
        self._audio = counter("audio_seconds", "Audio made.")
        self._requests = counter("requests", "Requests given to the engine, by how they ended.", "outcome")
        engine.on_batch = histogram("batch_size", "Jobs that a worker ran together.", _SIZES).observe
        gauge("connections", "HTTP requests and WebSockets in progress.", connections)
        gauge("open_requests", "Requests in the engine.", lambda: engine.status().open_requests)
        gauge("queued_jobs", "Jobs that wait for a worker.", lambda: engine.status().waiting_jobs)
        gauge("state_bytes", "Saved state of voices and streams.", lambda: engine.status().state_bytes)
        gauge("state_budget_bytes", "The most that saved state may take.", lambda: engine.status().state_budget)

    @contextmanager
    def request(self, via: str) -> Iterator[Callable[[Chunk], None]]:
        """Follow one request; call what this gives with each chunk."""
        started, seconds, outcome = time.monotonic(), 0.0, "cancelled"

        def note(chunk: Chunk) -> None:
            nonlocal seconds
            if chunk.duration and not seconds:
                self._first_audio.labels(via).observe(time.monotonic() - started)
            seconds += chunk.duration
            self._audio.inc(chunk.duration)

        try:
            yield note
            outcome = "completed"
            if seconds:
                self._factor.labels(via).observe((time.monotonic() - started) / seconds)
        except Exception as error:
            outcome = "refused" if isinstance(error, BusyError | InputError) else "failed"
            raise
        finally:
            self._requests.labels(outcome).inc()

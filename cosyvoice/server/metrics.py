"""Prometheus metrics, in a registry of the server's own."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.utils import floatToGoString

from cosyvoice import Chunk, Status, __version__
from cosyvoice.errors import BusyError, InputError
from cosyvoice.server.request_log import Record

_SECONDS = (0.05, 0.1, 0.15, 0.2, 0.3, 0.5, 0.75, 1, 1.5, 2.5, 5, 10, 30)
_FACTORS = (0.02, 0.05, 0.1, 0.2, 0.35, 0.5, 0.75, 1, 1.5, 2.5, 5, 10)
_SIZES = (1, 2, 4, 8, 16, 32, 64, math.inf)


class _EngineCollector:
    def __init__(self, status: Callable[[], Status]) -> None:
        self._status = status

    def collect(self) -> Iterator[Metric]:
        status = self._status()
        info = GaugeMetricFamily("cosyvoice_build_info", "What is running.", labels=["version", "lm", "runner"])
        info.add_metric([__version__, status.lm, status.backend], 1)
        yield info
        for name, meaning, value in [
            ("open_requests", "Requests in the engine.", status.open_requests),
            ("queued_jobs", "Jobs that wait for the LM or for a worker.", status.queued_jobs),
            ("state_bytes", "The flow's cache that voices and streams hold.", status.state_bytes),
            ("state_budget_bytes", "The most that they may hold.", status.state_budget_bytes),
        ]:
            yield GaugeMetricFamily(f"cosyvoice_{name}", meaning, value)
        meaning = "Audio whose flow was computed again, for lack of room in the cache."
        yield CounterMetricFamily("cosyvoice_recomputed_seconds", meaning, status.recomputed_seconds)
        busy = CounterMetricFamily("cosyvoice_busy_seconds", "Time that a stage was at work.", labels=["stage"])
        for stage, seconds in status.busy_seconds.items():
            busy.add_metric([stage], seconds)
        yield busy
        sizes = status.batch_sizes.items()
        buckets = [(floatToGoString(most), sum(count for size, count in sizes if size <= most)) for most in _SIZES]
        jobs = sum(size * count for size, count in sizes)
        yield HistogramMetricFamily("cosyvoice_batch_size", "Jobs that a worker ran together.", buckets, jobs)


class Metrics:
    def __init__(self, status: Callable[[], Status], connections: Callable[[], int]) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        registry.register(_EngineCollector(status))

        def histogram(name: str, meaning: str, buckets: tuple[float, ...], *labels: str) -> Histogram:
            return Histogram(name, meaning, labels, "cosyvoice", registry=registry, buckets=buckets)

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(name, meaning, labels, "cosyvoice", registry=registry)

        self._first_audio = histogram("first_audio_seconds", "From a request to its first audio.", _SECONDS, "via")
        self._factor = histogram("real_time_factor", "Seconds taken for each second of audio.", _FACTORS, "via")
        self._audio = counter("audio_seconds", "Audio made.")
        self._requests = counter("requests", "Requests given to the engine, by how they ended.", "outcome")
        self._responses = counter("responses", "HTTP requests and utterances, by their status.", "route", "status")
        self._underruns = counter("underruns", "Times that a stream's player would have run dry.")
        self._underrun_seconds = counter("underrun_seconds", "How long those lasted.")
        meaning = "HTTP requests and WebSockets in progress."
        Gauge("cosyvoice_connections", meaning, registry=registry).set_function(connections)

    def count(self, record: Record) -> None:
        self._responses.labels(record.route, record.status).inc()
        self._underruns.inc(record.gaps)
        self._underrun_seconds.inc(record.gap_seconds)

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

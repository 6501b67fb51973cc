"""What became of each request, as a line of the log. It holds no text of the request's but its id."""

import json
import logging
import math
import queue
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from datetime import UTC, datetime
from logging.handlers import QueueHandler, QueueListener

from cosyvoice import Chunk

CLIENT_LEFT = 499  # as nginx calls it
_MAX_WAITING_LINES = 10_000

logger = logging.getLogger("cosyvoice.requests")


@dataclass(eq=False)
class Record:
    """An HTTP request, or an utterance on a WebSocket. It follows a player that starts at the first audio."""

    id: str
    route: str = "other"  # a pattern, since a path may hold anything
    status: int = CLIENT_LEFT
    utterance: int | None = None
    voice: str | None = None
    characters: int = 0
    text_ended_at: float = 0.0  # infinite while more may come
    is_played_live: bool = True  # false for a finished file
    began: float = field(default_factory=time.monotonic)
    first_audio_seconds: float | None = None
    audio_seconds: float = 0.0
    gaps: int = 0
    gap_seconds: float = 0.0
    _dry_at: float = math.inf
    _needs_text: bool = True

    def note(self, chunk: Chunk, interleaved: bool) -> None:
        if chunk.duration:
            now = time.monotonic()
            if self.first_audio_seconds is None:
                self.first_audio_seconds, self._dry_at = now - self.began, now
            # Silence in which the next sentence may still have been unwritten is not the server's.
            is_ours = self.text_ended_at < self._dry_at or not self._needs_text
            if now > self._dry_at and is_ours and self.is_played_live:
                self.gaps += 1
                self.gap_seconds += now - self._dry_at
            self._dry_at = max(self._dry_at, now) + chunk.duration
            self.audio_seconds += chunk.duration
        self._needs_text = interleaved or chunk.finish_reason is not None

    def log(self, as_json: bool) -> None:
        first = self.first_audio_seconds
        fields = {
            "time": datetime.now(UTC).isoformat(timespec="milliseconds"),
            "id": self.id,
            "utterance": self.utterance,
            "route": self.route,
            "status": self.status,
            "total_ms": round(1000 * (time.monotonic() - self.began)),
            "voice": self.voice,
            "characters": self.characters,
            "first_audio_ms": None if first is None else round(1000 * first),
            "audio_seconds": round(self.audio_seconds, 2),
            "gaps": self.gaps,
            "gap_ms": round(1000 * self.gap_seconds),
        }
        if as_json:
            logger.info("%s", json.dumps(fields))
        else:
            fields["voice"] = self.voice and json.dumps(self.voice, ensure_ascii=False)  # a name may hold spaces
            logger.info("%s", " ".join(f"{name}={value}" for name, value in fields.items() if value is not None))


current_record: ContextVar[Record] = ContextVar("current_record")


@contextmanager
def to_standard_error() -> Iterator[None]:
    """From a thread, so that a pipe that no one reads holds up no speech."""
    lines: queue.SimpleQueue[logging.LogRecord] = queue.SimpleQueue()
    handler, writer = QueueHandler(lines), QueueListener(lines, logging.StreamHandler())
    handler.addFilter(lambda _: lines.qsize() < _MAX_WAITING_LINES)
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False
    writer.start()
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.propagate = True
        writer.stop()

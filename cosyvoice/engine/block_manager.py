"""The memory budget for the flow's saved state. Used on the engine's loop only.

Saved state is a cache: whoever lacks some computes those frames again, to the same result. So nobody ever waits for
memory, and anything idle may be dropped.
"""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from cosyvoice.models.common.paged_cache import FlowState


@dataclass(eq=False)
class Holding:
    """A state, and the bytes by which it extends `base`."""

    base: FlowState = field(default_factory=FlowState)
    state: FlowState = field(default_factory=FlowState)
    size: int = 0
    voice_key: bytes | None = None
    users: int = 0
    preparing: asyncio.Lock = field(default_factory=asyncio.Lock)


class StateStore:
    def __init__(self, budget: int) -> None:
        self.budget = budget
        self.used = 0
        self._voices: dict[bytes, Holding] = {}
        self._idle: dict[Holding, None] = {}  # least recently used first

    def reserve(self, holding: Holding, size: int) -> bool:
        """Make room for `holding` to grow by `size` bytes, if dropping idle state can."""
        if self.used + size - sum(idle.size for idle in self._idle) > self.budget:
            return False
        while self.used + size > self.budget:
            self._drop(next(iter(self._idle)))
        self.used += size
        holding.size += size
        return True

    @contextmanager
    def voice(self, key: bytes) -> Iterator[Holding]:
        """A voice's prompt state, shared by its streams and kept after them while there is room."""
        holding = self._voices.setdefault(key, Holding(voice_key=key))
        self._idle.pop(holding, None)
        holding.users += 1
        try:
            yield holding
        finally:
            holding.users -= 1
            if not holding.users:
                self._idle[holding] = None
                if not holding.state.tokens:
                    self._drop(holding)

    @contextmanager
    def stream(self, base: FlowState) -> Iterator[Holding]:
        holding = Holding(base, base)
        try:
            yield holding
        finally:
            self._drop(holding)

    @contextmanager
    def idle(self, holding: Holding) -> Iterator[None]:
        """While a stream waits for its reader, others may take its memory."""
        self._idle[holding] = None
        try:
            yield
        finally:
            self._idle.pop(holding, None)

    def _drop(self, holding: Holding) -> None:
        self._idle.pop(holding, None)
        self.used -= holding.size
        holding.state, holding.size = holding.base, 0
        if holding.voice_key is not None:
            del self._voices[holding.voice_key]

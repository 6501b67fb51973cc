"""Waits on clients. Each has a limit, and a much shorter one when someone else needs what it holds."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import dataclass

STALLED_READER_SECONDS = 300  # long, since a player that reads at its own pace empties a socket's buffer slowly
CROWDED_SECONDS = 30


@dataclass(eq=False)
class _Wait:
    timeout: asyncio.Timeout
    since: Callable[[], float]
    is_speaking: bool


class ClientWaits:
    """A block that is given up on raises TimeoutError."""

    def __init__(self) -> None:
        self._waits: set[_Wait] = set()

    def for_reader(self, *, is_speaking: bool) -> AbstractAsyncContextManager[None]:
        began = time.monotonic()
        return self._waiting(STALLED_READER_SECONDS, lambda: began, is_speaking)

    def for_sender(self, since: Callable[[], float], seconds: float | None = None) -> AbstractAsyncContextManager[None]:
        """`since` tells when the client last had work for the server."""
        return self._waiting(seconds, since, is_speaking=False)

    def make_room(self, *, in_engine: bool) -> None:
        """Give up on the client that has been waited for longest, of those that hold what is lacking."""
        holders = [wait for wait in self._waits if wait.is_speaking or not in_engine]
        longest = min(holders, key=lambda wait: wait.since(), default=None)
        if longest and time.monotonic() - longest.since() > CROWDED_SECONDS and not longest.timeout.expired():
            self._waits.remove(longest)
            longest.timeout.reschedule(0)

    @asynccontextmanager
    async def _waiting(
        self, seconds: float | None, since: Callable[[], float], is_speaking: bool
    ) -> AsyncIterator[None]:
        async with asyncio.timeout(seconds) as timeout:
            self._waits.add(wait := _Wait(timeout, since, is_speaking))
            try:
                yield
            finally:
                self._waits.discard(wait)

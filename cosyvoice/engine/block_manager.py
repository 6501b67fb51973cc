"""Who holds which pages of the flow's cache. Used on the engine's loop only.

Whoever lacks pages computes those frames again, to the same result. So nobody ever waits for memory, and anything idle
may be dropped.
"""

import asyncio
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from cosyvoice.models.cache import PagedCache


@dataclass(eq=False)
class BlockTable:
    """The pages of a voice's prompt or of a stream, one for each chunk from the first on."""

    pages: list[int] = field(default_factory=list)
    shared: int = 0  # how many of the first are its voice's
    voice_key: bytes | None = None
    users: int = 0
    filling: asyncio.Lock = field(default_factory=asyncio.Lock)


class BlockManager:
    def __init__(self, cache: PagedCache) -> None:
        self.cache = cache
        self._references = Counter[int]()  # from tables, and from jobs that a worker may be running
        self._free = dict.fromkeys(range(cache.pages, 0, -1), 0.0)  # since when; the last was freed last
        self._voices: dict[bytes, BlockTable] = {}
        self._idle: dict[BlockTable, None] = {}  # least recently used first

    @property
    def used_bytes(self) -> int:
        return (self.cache.pages - len(self._free)) * self.cache.page_bytes

    def grow(self, table: BlockTable, pages: int) -> None:
        """Give `table` that many pages, or as near to it as dropping idle tables allows."""
        while len(self._free) < pages - len(table.pages) and self._idle:
            self._drop(min(self._idle, key=lambda idle: idle.voice_key is None))  # voices first: nobody waits for them
        new = [self._free.popitem()[0] for _ in range(min(pages - len(table.pages), len(self._free)))]
        self.retain(new)
        table.pages += new

    def shrink(self, table: BlockTable, pages: int) -> None:
        self.release(table.pages[pages:])
        del table.pages[pages:]

    def retain(self, pages: Iterable[int]) -> None:
        self._references.update(pages)

    def release(self, pages: Iterable[int]) -> None:
        for page in pages:
            self._references[page] -= 1
            if not self._references[page]:
                del self._references[page]
                self._free[page] = time.monotonic()

    def give_back(self, idle_seconds: float) -> bool:
        """Return the memory of pages that have been free for so long. True if others are still to follow."""
        resident = [page for page in tuple(self.cache.resident) if page in self._free]
        due = [page for page in resident if time.monotonic() - self._free[page] >= idle_seconds]
        for page in due:
            self.cache.give_back(page)
        return len(due) < len(resident)

    @contextmanager
    def voice(self, key: bytes) -> Iterator[BlockTable]:
        """A voice's pages, shared by its streams and kept after them while there is room."""
        table = self._voices.setdefault(key, BlockTable(voice_key=key))
        self._idle.pop(table, None)
        table.users += 1
        try:
            yield table
        finally:
            table.users -= 1
            if not table.users:
                self._idle[table] = None
                if not table.pages:
                    self._drop(table)

    @contextmanager
    def stream(self, voice: BlockTable) -> Iterator[BlockTable]:
        table = BlockTable(voice.pages.copy(), shared=len(voice.pages))
        self.retain(table.pages)
        try:
            yield table
        finally:
            self.shrink(table, 0)

    @contextmanager
    def idle(self, table: BlockTable) -> Iterator[None]:
        """While a stream waits for its caller, others may take its own pages."""
        self._idle[table] = None
        try:
            yield
        finally:
            self._idle.pop(table, None)

    def _drop(self, table: BlockTable) -> None:
        """All or nothing: only the last page that a step filled holds the convolutions' state to go on from."""
        self._idle.pop(table, None)
        self.shrink(table, table.shared)
        if table.voice_key is not None:
            del self._voices[table.voice_key]

"""The LM in this process. A step serves the most urgent request, and others that can come along."""

import asyncio
import math
import time
from collections import deque
from collections.abc import AsyncGenerator, Iterator
from functools import partial

from cosyvoice.errors import _as_engine_error
from cosyvoice.llm.base import LmRequest, RunSteps, Slots, Urgency
from cosyvoice.models.cache import BLOCK_TOKENS
from cosyvoice.runners.torch_lm import PREFILL_TOKENS, LmRunner, Row


class _Sequence:
    """Written by the worker alone, but for `closed`."""

    def __init__(self, request: LmRequest) -> None:
        self.request = request
        self.ids = list(request.prompt)
        self.drawn: list[int] = []
        self.block_table: list[int] = []
        self.cached = 0
        self.last_piece_at: float | None = None  # while its prompt is being read in pieces
        self.closed = False
        self.results: asyncio.Queue[list[int] | Exception | None] = asyncio.Queue()
        self._loop = asyncio.get_running_loop()

    @property
    def next_positions(self) -> range:
        return range(self.cached, min(len(self.ids), self.cached + PREFILL_TOKENS))

    @property
    def room(self) -> int:
        """How many more tokens it may draw."""
        return self.request.sampling.count - len(self.drawn)

    def urgency(self) -> Urgency:
        """After each piece, a long prompt queues anew, behind the streams that have run dry or arrived meanwhile."""
        urgency, since = self.request.urgency(), self.last_piece_at
        return urgency if since is None else urgency._replace(due=max(urgency.due, since))

    def send(self, result: list[int] | Exception | None) -> None:
        self._loop.call_soon_threadsafe(self.results.put_nowait, result)

    def end(self, error: Exception | None) -> None:
        self.closed = True
        self.send(error)


class InProcessLM:
    alive = ready = True

    def __init__(self, runner: LmRunner, run_steps: RunSteps) -> None:
        self.spec, self._runner, self._run_steps, self._slots = runner.spec, runner, run_steps, Slots(runner.slots)
        self._sequences: list[_Sequence] = []
        # The worker's alone: who holds blocks, and the ids and blocks of requests that another will continue.
        self._free_blocks = list(range(runner.blocks, 0, -1))
        self._holders: list[_Sequence] = []
        self._resumable: deque[tuple[list[int], list[int]]] = deque()

    @property
    def waiting(self) -> int:
        return self._slots.waiting + sum(not sequence.cached for sequence in self._open())

    def describe(self) -> str:
        return self._runner.name

    async def start(self) -> None:
        """Its runner comes ready."""

    def close(self) -> None:
        """Its worker belongs to the engine."""

    async def generate(self, request: LmRequest) -> AsyncGenerator[list[int], None]:
        async with self._slots.take(request.urgency):
            sequence = _Sequence(request)
            self._sequences.append(sequence)
            driver = asyncio.create_task(self._drive(sequence))
            try:
                while (result := await sequence.results.get()) is not None:
                    if isinstance(result, Exception):
                        raise result
                    self._slots.review()
                    yield result
            finally:
                sequence.closed = True
                self._sequences.remove(sequence)
                driver.cancel()

    def _open(self) -> list[_Sequence]:
        return [sequence for sequence in tuple(self._sequences) if not sequence.closed]

    async def _drive(self, lead: _Sequence) -> None:
        try:
            await self._run_steps(partial(self._steps, lead), lead.urgency)
        except Exception as error:  # the worker is stuck, and may yet write to any of them
            for sequence in self._open():
                sequence.end(error)

    def _steps(self, lead: _Sequence) -> Iterator[None]:
        while not lead.closed:
            self._step(self._schedule(lead))
            yield

    def _schedule(self, lead: _Sequence) -> list[_Sequence]:
        """One-shot requests never slow a stream's step. A further prompt joins only if all of it still fits."""
        batch, room, for_stream = [], PREFILL_TOKENS, lead.urgency().is_stream
        for sequence in sorted(self._open(), key=lambda one: (one is not lead, one.urgency().due)):
            unread = len(sequence.ids) - sequence.cached - 1  # besides the one id that decoding reads
            if sequence is lead or (unread <= room and (sequence.urgency().is_stream or not for_stream)):
                batch.append(sequence)
                room = max(room - unread, 0)
        return batch

    def _step(self, sequences: list[_Sequence]) -> None:
        """A pass for each piece of a prompt, and one for all that read a single id."""
        self._collect_blocks()
        # The lead comes first, and may take the others' blocks.
        ready = [sequence for sequence in sequences if self._reserve(sequence, may_preempt=sequence is sequences[0])]
        decoding = [sequence for sequence in ready if len(sequence.next_positions) == 1]
        for batch in filter(None, [*([sequence] for sequence in ready if sequence not in decoding), decoding]):
            self._advance(batch)

    def _advance(self, batch: list[_Sequence]) -> None:
        try:
            tokens = self._next_tokens(batch)
        except Exception as error:
            if len(batch) == 1:
                batch[0].end(_as_engine_error("The LM", error))
            else:
                for sequence in batch:  # alone, so that only the one at fault fails
                    self._advance([sequence])
            return
        for sequence, own in zip(batch, tokens, strict=True):
            sequence.cached = sequence.next_positions.stop
            sequence.last_piece_at = time.monotonic() if sequence.cached < len(sequence.ids) else None
            if sequence.last_piece_at is None and not sequence.closed:
                stop = next((index + 1 for index, token in enumerate(own) if token >= self.spec.speech_vocab), None)
                own = own[:stop][: sequence.room]
                sequence.ids += own
                sequence.drawn += own
                sequence.cached = len(sequence.ids) - 1
                sequence.send(own)
                if stop or not sequence.room:
                    sequence.end(None)

    def _next_tokens(self, batch: list[_Sequence]) -> list[list[int]]:
        """Tokens mean nothing after an end, past a request's count, or for a prompt that is not read to its end."""
        rows = [
            Row(
                one.ids[one.cached : one.next_positions.stop],
                one.cached,
                one.block_table,
                one.request.sampling,
                one.drawn,
            )
            for one in batch
        ]
        return self._runner.step(rows)[0].tolist()

    def _collect_blocks(self) -> None:
        for sequence in [holder for holder in self._holders if holder.closed]:
            if sequence.request.continued and not sequence.room:
                self._resumable.append((sequence.ids[: sequence.cached], sequence.block_table))
                sequence.block_table = []
            self._release(sequence)
        while len(self._resumable) > self._runner.slots:
            self._free_blocks += self._resumable.popleft()[1]

    def _release(self, sequence: _Sequence) -> None:
        """If it is still open, it will read all its ids again."""
        self._holders.remove(sequence)
        self._free_blocks += sequence.block_table
        sequence.block_table, sequence.cached = [], 0

    def _reserve(self, sequence: _Sequence, may_preempt: bool) -> bool:
        """Get the blocks for its next positions. At first, those of the request that it continues."""
        if sequence not in self._holders:
            self._holders.append(sequence)
            for ids, block_table in self._resumable:
                if len(ids) < len(sequence.ids) and sequence.ids[: len(ids)] == ids:
                    sequence.cached, sequence.block_table = len(ids), block_table
                    self._resumable.remove((ids, block_table))
                    break
        read_back = min(self._runner.steps, sequence.room) - 1  # tokens that a pass reads as soon as it has drawn them
        while len(sequence.block_table) < math.ceil((sequence.next_positions.stop + read_back) / BLOCK_TOKENS):
            if self._free_blocks:
                sequence.block_table.append(self._free_blocks.pop())
            elif self._resumable:
                self._free_blocks += self._resumable.popleft()[1]
            elif may_preempt:
                others = (holder for holder in self._holders if holder is not sequence)
                self._release(max(others, key=lambda one: (not one.urgency().is_stream, one.urgency().due)))
            else:
                return False
        return True

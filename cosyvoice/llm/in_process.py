"""The LM in this process: its requests' tokens and blocks of cache. The scheduler chooses who is in each step."""

import asyncio
import math
import time
from collections import deque
from collections.abc import AsyncGenerator, Sequence
from contextlib import suppress
from functools import partial

from cosyvoice.llm.base import LmRequest, RunSteps, Urgency
from cosyvoice.models.cache import BLOCK_TOKENS
from cosyvoice.runners.steps import Operation, Step, Steps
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
        return urgency if since is None else Urgency(max(urgency.due, since), urgency.is_stream)


def _hand_over(drawn: list[tuple[_Sequence, list[int]]]) -> None:
    """All of a pass's tokens in one visit to the loop."""
    for sequence, tokens in drawn:
        sequence.results.put_nowait(tokens)


class InProcessLM:
    alive = ready = True

    def __init__(self, runner: LmRunner, run_steps: RunSteps) -> None:
        self.spec, self._runner, self._run_steps = runner.spec, runner, run_steps
        self._operation = Operation("lm", lambda _, sequences, __: self._step(sequences), self._batch)
        self._sequences: set[_Sequence] = set()
        # The worker's alone: who holds blocks, and the ids and blocks of requests that another will continue.
        self._free_blocks = list(range(runner.blocks, 0, -1))
        self._holders: list[_Sequence] = []
        self._resumable: deque[tuple[list[int], list[int]]] = deque()

    @property
    def waiting(self) -> int:
        return sum(not (sequence.cached or sequence.closed) for sequence in tuple(self._sequences))

    def describe(self) -> str:
        return self._runner.name

    async def start(self) -> None:
        self._loop = asyncio.get_running_loop()

    def close(self) -> None:
        """Its worker belongs to the engine."""

    async def generate(self, request: LmRequest) -> AsyncGenerator[list[int], None]:
        self._sequences.add(sequence := _Sequence(request))
        driver = asyncio.create_task(self._drive(sequence))
        try:
            while (result := await sequence.results.get()) is not None:
                if isinstance(result, Exception):
                    raise result
                yield result
        finally:
            sequence.closed = True
            self._sequences.remove(sequence)
            driver.cancel()

    async def _drive(self, sequence: _Sequence) -> None:
        try:
            await self._run_steps(partial(self._steps, sequence), sequence.urgency)
        except Exception as error:
            sequence.results.put_nowait(error)
        else:
            sequence.results.put_nowait(None)

    def _steps(self, sequence: _Sequence) -> Steps[None]:
        """A step's size is what it has to read besides the one id that decoding does."""
        while True:
            yield Step(self._operation, [sequence], len(sequence.ids) - sequence.cached - 1)
            if sequence.closed:
                return

    def _batch(self, steps: Sequence[Step]) -> list[int]:
        """A further prompt joins only if all of it still fits."""
        taken, room = list[int](), PREFILL_TOKENS
        for index, (_, _, unread) in enumerate(steps):
            if not taken or (unread <= room and len(taken) < self._runner.slots):
                taken.append(index)
                room = max(room - unread, 0)
        return taken

    def _step(self, sequences: list[_Sequence]) -> list[None]:
        """A pass for each piece of a prompt, and one for all that read a single id."""
        self._collect_blocks()
        # The most urgent comes first, and may take the others' blocks.
        ready = [one for one in sequences if not one.closed and self._reserve(one, may_preempt=one is sequences[0])]
        reading = [[sequence] for sequence in ready if len(sequence.next_positions) > 1]
        for batch in filter(None, [*reading, [sequence for sequence in ready if len(sequence.next_positions) == 1]]):
            self._advance(batch)
        return [None] * len(sequences)

    def _advance(self, batch: list[_Sequence]) -> None:
        drawn = []
        for sequence, own in zip(batch, self._next_tokens(batch), strict=True):
            sequence.cached = sequence.next_positions.stop
            sequence.last_piece_at = time.monotonic() if sequence.cached < len(sequence.ids) else None
            if sequence.last_piece_at is None and not sequence.closed:
                stop = next((index + 1 for index, token in enumerate(own) if token >= self.spec.speech_vocab), None)
                own = own[:stop][: sequence.room]
                sequence.ids += own
                sequence.drawn += own
                sequence.cached = len(sequence.ids) - 1
                drawn.append((sequence, own))
                if stop or not sequence.room:
                    sequence.closed = True
        with suppress(RuntimeError):  # the engine has closed
            self._loop.call_soon_threadsafe(_hand_over, drawn)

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
                self._release(max(others, key=lambda one: (not one.urgency().is_stream, one.urgency().priority)))
            else:
                return False
        return True

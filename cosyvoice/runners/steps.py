"""Work as a sequence of short steps, each of which can share a batch with others' steps of the same operation."""

import math
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np

from cosyvoice.models.base import FRAMES_PER_TOKEN, ChunkResult, ChunkTask, Mel, Samples, Stage, Token2Wav
from cosyvoice.models.cache import PagedCache
from cosyvoice.runners.cuda_graphs import batch_chunks, most_rows, padded_chunks
from cosyvoice.runners.torch_runner import FlowRow, Runner, vocoder_rows

T = TypeVar("T")
_PIECE_FRAMES = 400  # the most new frames in one call of the vocoder, which bounds memory and lets urgent work in
_CPU_CHUNKS = 4  # a CPU is saturated by so many, and a larger batch would only delay each of them
_LEAST_SHARE_OF_FLOW, _LEAST_SHARE_OF_VOCODER = 0.8, 0.4  # of the longest row in a batch, to which all are padded


@dataclass(frozen=True, eq=False)
class Operation:
    stage: Stage
    # Gives a result for each row, and after an error is run again. The number is the steps that a solver may take.
    run: Callable[[Runner, list[Any], int], Sequence[Any]]
    # From the steps that wait, the most urgent first: which of them go in one batch with the first.
    batch: Callable[[Sequence["Step"]], Sequence[int]] = lambda steps: [0]
    is_solver: bool = False


class Step(NamedTuple):
    operation: Operation
    rows: Sequence[Any]
    size: int = 0  # of each row, in the operation's own unit


Steps = Generator[Step, Any, T]  # it is sent the results of each step's rows, and does no work before its first


def unbatched(stage: Stage, work: Callable[[Runner], Generator[Any, None, T]]) -> Steps[T]:
    """Work that shares no batch, and pauses by itself."""
    [runner] = yield (step := Step(Operation(stage, lambda runner, *_: [runner]), [None]))
    pauses = work(runner)
    while True:
        try:
            next(pauses)
        except StopIteration as end:
            return end.value
        yield step


def _of_like_size(least_share: float, room: Callable[[int], float], steps: Sequence[Step]) -> list[int]:
    """`room` gives the rows that fit, from the size of the longest."""
    taken, count, shortest, longest = [0], len(steps[0].rows), steps[0].size, steps[0].size
    most = most_rows(room(longest))
    for index, (_, rows, size) in enumerate(steps[1:], start=1):
        if count >= most:
            break
        if not shortest <= size <= longest:
            if min(shortest, size) < least_share * max(longest, size) or count >= most_rows(room(size)):
                continue
            shortest, longest = min(shortest, size), max(longest, size)
            most = most_rows(room(longest))
        if count + len(rows) <= most:
            taken.append(index)
            count += len(rows)
    return taken


class Token2WavSteps:
    """Speech tokens to audio: the encoder, the steps of the solver, and the vocoder."""

    def __init__(self, model: Token2Wav, cache: PagedCache, max_chunks: int) -> None:
        self._flow, self._vocoder, self._cache, self._max_chunks = model.flow, model.vocoder, cache, max_chunks
        self._operations = {chunked: self._flow_operations(chunked) for chunked in (False, True)}
        batch = partial(_of_like_size, _LEAST_SHARE_OF_VOCODER, partial(vocoder_rows, max_chunks))
        self._vocode = Operation("vocoder", lambda runner, pieces, _: runner.vocode(pieces), batch)

    def _flow_operations(self, chunked: bool) -> tuple[Operation, Operation]:
        def encode(runner: Runner, tasks: list[ChunkTask], _: int) -> list[FlowRow]:
            return runner.encode(tasks, cache=self._cache, chunked=chunked)

        def solve(runner: Runner, rows: list[FlowRow], turn: int) -> list[FlowRow]:
            while turn and (active := [index for index, row in enumerate(rows) if row.mel is None]):
                steps = min(turn, self._flow.steps - max(rows[index].span.step for index in active))
                moved = runner.solve([rows[index] for index in active], steps, cache=self._cache, chunked=chunked)
                for index, row in zip(active, moved, strict=True):
                    rows[index] = row
                turn -= steps
            return rows

        room = batch_chunks(self._max_chunks, chunked) or _CPU_CHUNKS
        batch = partial(_of_like_size, _LEAST_SHARE_OF_FLOW, lambda chunks: room / chunks)
        return Operation("flow", encode, batch), Operation("flow", solve, batch, is_solver=True)

    def mel(self, task: ChunkTask, chunked: bool) -> Steps[Mel]:
        """From the task's `start` on."""
        (encode, solve), chunk, parts = self._operations[chunked], self._flow.config.chunk_tokens, self._rows(task)
        size = padded_chunks(parts[0].stop - task.cached * chunk, chunk)
        rows, mels = list[FlowRow](), list[Mel]()
        while parts or rows:
            if parts:
                rows += yield Step(encode, [parts.pop(0)], size)
            rows = list((yield Step(solve, rows, size)))
            while rows and (mel := rows[0].mel) is not None:
                mels.append(mel[: rows.pop(0).span.tokens * FRAMES_PER_TOKEN])
        return np.concatenate(mels)[(task.start - task.cached * chunk) * FRAMES_PER_TOKEN :]

    def _rows(self, task: ChunkTask) -> list[ChunkTask]:
        """Half of all voices need two chunks for first audio. On a card they are two rows, which fit any batch.

        The second reads the first one's page, and so follows it at least a step behind.
        """
        chunk, middle = self._flow.config.chunk_tokens, task.cached + 1
        if self._max_chunks and math.ceil(task.stop / chunk) == middle + 1 and len(task.block_table) >= middle:
            return [
                replace(task, stop=middle * chunk, block_table=task.block_table[:middle]),
                replace(task, cached=middle),
            ]
        return [task]

    def audio(self, task: ChunkTask, chunked: bool) -> Steps[ChunkResult]:
        assert task.state is not None
        mel, stretch = task.state.stretch.advance((yield from self.mel(task, chunked)), last=task.last)
        state, audio = task.state._replace(stretch=stretch), list[Samples]()
        for start in range(0, len(mel) or 1, _PIECE_FRAMES):
            part, is_final = mel[start : start + _PIECE_FRAMES], start + _PIECE_FRAMES >= len(mel)
            piece = self._vocoder.plan(state, part, first=task.first and is_final, last=task.last and is_final)
            state = piece.state
            if piece.frames:
                [(samples, state)] = yield Step(self._vocode, [piece], piece.frames)
                audio.append(samples)
        return ChunkResult(audio, state)

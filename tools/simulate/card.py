"""A simulated H200 under the real engine. Where the runners would replay a CUDA graph, they only wait.

It leaves out what the table does not hold: the cost of a longer past or a longer sentence, the capture of a new shape,
and the step that a worker queues ahead on a real card. The table includes the host's share, which is here spent again.
"""

import math
import threading
import time
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import torch
from torch import Tensor

from cosyvoice import AutoModel, CosyVoice2
from cosyvoice.engine import engine
from cosyvoice.models.base import Family, Qwen2Config
from cosyvoice.models.cache import PagedCache
from cosyvoice.models.flow import ESTIMATOR
from cosyvoice.models.ops import Ops
from cosyvoice.runners import OpenRunner, RunnerOptions
from cosyvoice.runners.torch_lm import LmRunner
from cosyvoice.runners.torch_runner import Runner


class Table(NamedTuple):
    """Milliseconds for each of `ROWS`, measured on one H200 with prototypes of the fused kernels. Never tune these."""

    encoder: Sequence[float]
    solver_step: Sequence[float]
    vocoder: Sequence[float]
    page_mb: float


ROWS = (1, 4, 16, 32, 64)
TABLES = {
    "CosyVoice2": Table((1.4, 1.6, 2.3, 3.4, 5.9), (1.86, 2.68, 3.73, 5.63, 9.48), (1.3, 2.2, 5.4, 9.7, 18.4), 32),
    # Of this encoder, only the two ends were measured.
    "CosyVoice3": Table((0.2, 0.25, 0.44, 0.69, 1.2), (1.35, 1.64, 3.08, 5.25, 9.11), (1.4, 2.1, 4.5, 8.4, 14.7), 95),
}
LM_TOKEN = (0.74, 0.80, 0.77, 1.10, 0.98)
LM_PROMPT_OF_128 = 1.2
VOCODER_FRAMES = 88  # in each row of the table
SLOWDOWN = 0.4  # each further stage that runs at the same time adds this much to a stage's time; the one fitted figure
H100_FREE_GB = 75  # after loading; an H200 has 135
_MOST_ROWS = 64
_SPEECH_TOKEN = 100


@cache
def _milliseconds(column: Sequence[float], rows: float) -> float:
    """Between the table's rows and past its end, on a straight line."""
    slope = (column[-1] - column[-2]) / (ROWS[-1] - ROWS[-2])
    return float(np.interp(rows, ROWS, column)) + slope * max(rows - ROWS[-1], 0)


@dataclass(eq=False)
class _Work:
    left: float  # seconds, if it ran alone
    ends: float = 0


class Card:
    def __init__(self, slowdown: float = SLOWDOWN) -> None:
        self._slowdown, self._lock = slowdown, threading.Lock()
        self._running: list[_Work] = []
        self._since = 0.0

    def run(self, milliseconds: float) -> None:
        """Sleep, and so without the GIL."""
        with self._lock:
            work = self.begin(milliseconds / 1000, time.perf_counter())
        while (remaining := work.ends - time.perf_counter()) > 0:
            time.sleep(remaining)

    def begin(self, seconds: float, now: float) -> _Work:
        """Work that is running is put off by this."""
        done, work = self._work_done_by(now), _Work(seconds)
        self._running = [one for one in self._running if one.ends > now]
        for one in self._running:
            one.left -= done
        self._running = sorted([*self._running, work], key=lambda one: one.left)
        self._since, ends, before = now, now, 0.0
        for index, one in enumerate(self._running):
            ends += (one.left - before) * self._stretch(index)
            one.ends, before = ends, one.left
        return work

    def _stretch(self, ended: int) -> float:
        return 1 + self._slowdown * (len(self._running) - ended - 1)

    def _work_done_by(self, now: float) -> float:
        """By each piece that is still running."""
        done, since = 0.0, self._since
        for index, one in enumerate(self._running):
            done, since = done + max(min(one.ends, now) - since, 0) / self._stretch(index), one.ends
        return done


class _FusedOps(Ops):
    """Has the runners choose the shapes that they do for the Triton kernels."""

    reads_pages = True

    def reads_blocks(self, config: Qwen2Config) -> bool:
        return True


class _FlowGraphs:
    def __init__(self, card: Card, table: Table, family: Family) -> None:
        self._card, self._table, self._family = card, table, family
        self.vocoder: Any = None

    def __call__(self, key: Any, function: object, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
        if key[0] == "vocoder":
            _, mel, carried = inputs
            frames = mel.shape[1] - self.vocoder.context - self.vocoder.lookahead
            self._card.run(_milliseconds(self._table.vocoder, len(mel) * max(frames / VOCODER_FRAMES, 1)))
            return _sound(len(mel), 2 + frames * self.vocoder.config.frame_samples), carried
        name, _, shape = key
        chunks = shape.requests * shape.tokens / self._family.geometry.chunk
        self._card.run(_milliseconds(self._table.solver_step if name == ESTIMATOR else self._table.encoder, chunks))
        mel = _sound(shape.requests, 2 * shape.tokens * 80).view(shape.requests, -1, 80)
        return (mel,)


_NOISE = 0.1 * torch.randn(1 << 23, generator=torch.Generator().manual_seed(0))  # silence would flatter the encoders


def _sound(rows: int, size: int) -> Tensor:
    return _NOISE[: rows * size].view(rows, size)


class _LmGraphs:
    def __init__(self, card: Card) -> None:
        self._card = card

    def __call__(self, shape: Any, function: Hashable, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
        if shape.tokens > 1:
            self._card.run(max(LM_PROMPT_OF_128 * shape.rows * shape.tokens / 128, LM_TOKEN[-1]))
        else:
            self._card.run(shape.steps * _milliseconds(LM_TOKEN, shape.rows))
        tokens = torch.full((shape.rows, shape.steps), _SPEECH_TOKEN)
        return tokens, tokens


@contextmanager
def simulated(folder: Path, card: Card, free_gb: float = H100_FREE_GB, **options: Any) -> Iterator[CosyVoice2]:
    """`folder` is a small seeded model. It speaks 0.8 s for each byte of text."""

    class Loader:
        dtype = torch.float16

        def __init__(self, family: Family, options: RunnerOptions, derived: object) -> None:
            self.model, table = family.token2wav(options.flow_steps, False), TABLES[family.manifest.name]
            self.model.vocoder.body.state_size  # noqa: B018 (found once, by a real pass)
            graphs = _FlowGraphs(card, table, family)
            graphs.vocoder = self.model.vocoder
            self.runners = [Runner(self.model, _FusedOps(), _MOST_ROWS, graphs)]
            # The engine takes its usual share of this, and so has as many pages as the published model would.
            free_bytes.return_value = math.floor(free_gb * 1000 / table.page_mb * self.model.page_bytes)

        def start(self, start_workers: Callable[[OpenRunner], Any]) -> Any:
            return start_workers(lambda: self.runners[0])

        def warm_up(self, cache: PagedCache) -> float:
            return self.runners[0].chunks_per_second(cache)

        def describe(self) -> str:
            return "a simulated card"

    def load_lm(family: Family, options: RunnerOptions, derived: object) -> LmRunner:
        runner = LmRunner(family, options.device, options.lm_dtype, options.lm_slots)
        runner.use(_FusedOps(), _LmGraphs(card))
        return runner

    def no_memory(runner: Runner, pages: int) -> PagedCache:
        cache = PagedCache({}, runner.flow.config.chunk_tokens, pages, torch.empty(0))
        cache.page_bytes = sum(spec.page_bytes for spec in runner.flow.cache_specs().values())
        return cache

    with ExitStack() as held:
        free_bytes = held.enter_context(mock.patch.object(engine, "free_bytes"))
        held.enter_context(mock.patch.multiple(engine, FlowLoader=Loader, load_lm=load_lm))
        held.enter_context(mock.patch.multiple(RunnerOptions, on_gpu=True, max_chunks=_MOST_ROWS))
        held.enter_context(mock.patch.object(Runner, "new_cache", no_memory))
        yield held.enter_context(AutoModel(folder, device="cpu", **options))

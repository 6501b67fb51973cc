"""The LM on vLLM's async engine, which is checked when it starts and restarted when it dies."""

import asyncio
import logging
import math
import threading
import time
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Generator, Iterator
from contextlib import AbstractContextManager, aclosing, asynccontextmanager, contextmanager, suppress
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch

from cosyvoice._concurrency import off_loop
from cosyvoice.checkpoint.derived import DerivedFiles, file_identity
from cosyvoice.errors import EngineError
from cosyvoice.llm.base import ONE_SHOT_SLACK_SECONDS, LmRequest, RunSteps, Urgency
from cosyvoice.llm.vllm import drift
from cosyvoice.llm.vllm.process import VllmProcess
from cosyvoice.llm.vllm.settings import SUPPORTED, VllmSettings, require_vllm
from cosyvoice.models.base import CONTEXT_LENGTH
from cosyvoice.models.sampling import SamplingParams, failure_id
from cosyvoice.runners.device import describe
from cosyvoice.runners.steps import unbatched

MAX_RESTARTS = 3
RESTART_WINDOW_SECONDS = 600
_PROBE_SECONDS = 600  # the first request may compile kernels
_TURN_SECONDS = 0.02  # after which the scheduler thinks again, if no token has come
_MOST_SILENT_TURNS = 500  # then it gives way to all other work, until it answers or is restarted
_ONE_SHOT_PRIORITY = 1 << 50  # milliseconds; later than any stream is due

logger = logging.getLogger(__name__)


@dataclass(eq=False)
class _Claim:
    urgency: Callable[[], Urgency]
    since: float = field(default_factory=time.monotonic)
    granted: asyncio.Event = field(default_factory=asyncio.Event)


class Slots:
    """The requests that vLLM runs at once. Streams go first, by when they are due, and keep a quarter."""

    def __init__(self, count: int) -> None:
        self._count, self._for_one_shots = count, max(count - max(count // 4, 1), 1)
        self._holders: list[_Claim] = []
        self._waiting: list[_Claim] = []

    @property
    def waiting(self) -> int:
        return len(self._waiting)

    @asynccontextmanager
    async def take(self, urgency: Callable[[], Urgency]) -> AsyncIterator[None]:
        claim = _Claim(urgency)
        self._waiting.append(claim)
        try:
            self.review()
            await claim.granted.wait()
            yield
        finally:
            (self._holders if claim.granted.is_set() else self._waiting).remove(claim)
            self.review()

    def review(self) -> None:
        """Fill the free slots. Urgency changes unannounced, so this is called with each token too."""
        while self._waiting and len(self._holders) < self._count and (claim := self._next()):
            self._waiting.remove(claim)
            self._holders.append(claim)
            claim.granted.set()

    def _next(self) -> _Claim | None:
        holders = [claim.urgency() for claim in self._holders]
        waiting = sorted(self._waiting, key=lambda claim: claim.urgency().priority)
        stream = next((claim for claim in waiting if claim.urgency().is_stream), None)
        one_shot = next((claim for claim in waiting if not claim.urgency().is_stream), None)
        one_shots = sum(not holder.is_stream for holder in holders)
        if one_shot and not one_shots and time.monotonic() - one_shot.since > ONE_SHOT_SLACK_SECONDS:
            return one_shot
        # Reading its prompt would hold up a first chunk.
        if stream or one_shots >= self._for_one_shots or any(holder.is_starting for holder in holders):
            return stream
        return one_shot


class VllmQwen2LM:
    def __init__(
        self,
        settings: VllmSettings,
        derived: DerivedFiles,
        stall_seconds: float,
        busy: Callable[[], AbstractContextManager[None]],
    ) -> None:
        """`busy` times the engine's work."""
        require_vllm()
        self.spec = settings.family.lm
        self._settings, self._derived, self._stall_seconds, self._busy = settings, derived, stall_seconds, busy
        # vLLM is given no more than it runs at once, so a request that is silent there is stuck, not queued.
        self._slots = Slots(settings.batch)
        self._parity = "not checked yet"
        self._process = VllmProcess(settings, derived)
        self._checked: VllmProcess | None = None
        self._given_up: str | None = None
        self._changed = asyncio.Event()
        self._awaiting_restart = 0
        self._run_steps: RunSteps | None = None
        self._is_its_turn, self._output, self._silent_turns = True, threading.Event(), 0

    @property
    def ready(self) -> bool:
        return self._checked is self._process and not self._process.died.is_set()

    @property
    def alive(self) -> bool:
        return self._given_up is None

    @property
    def waiting(self) -> int:
        return self._slots.waiting + self._awaiting_restart

    def describe(self) -> str:
        return f"vLLM {self._process.version}, {self._settings.dtype}; parity: {self._parity}"

    async def start(self) -> None:
        # Reading the weights here first turns a damaged file into our own error, not one in a child's log.
        await off_loop(lambda: drift.decoder_logits(self._settings.family, [0], 1))
        self._loop = asyncio.get_running_loop()
        await self._launch()
        self._supervisor = asyncio.create_task(self._supervise())

    def close(self) -> None:
        self._process.stop()

    def take_turns(self, run_steps: RunSteps) -> None:
        """For when it shares the cores with the flow. Each request then asks for turns, as one in this process does."""
        self._run_steps = run_steps

    def set_turn(self, is_its_turn: bool) -> None:
        """From any thread. vLLM is paused while the turn is another's."""
        if is_its_turn != self._is_its_turn:
            self._is_its_turn = is_its_turn
            with suppress(RuntimeError):  # the engine has closed
                self._loop.call_soon_threadsafe(self._follow_turn)

    def _follow_turn(self) -> None:
        if self.ready:
            self._process.set_paused(not self._is_its_turn)

    def _take_all_turns(self, turns: asyncio.Future[None]) -> None:
        if not turns.cancelled() and turns.exception():  # no worker is left to give any
            self.set_turn(True)

    @contextmanager
    def _turns(self, request: LmRequest) -> Iterator[None]:
        def wait_for_tokens(_: object) -> Generator[None, None, None]:
            while True:
                self._silent_turns = 0 if self._output.wait(_TURN_SECONDS) else self._silent_turns + 1
                self._output.clear()
                yield

        def urgency() -> Urgency:
            is_stuck = self._silent_turns > _MOST_SILENT_TURNS
            return request.urgency()._replace(due=math.inf) if is_stuck else request.urgency()

        assert self._run_steps is not None
        turns = asyncio.ensure_future(self._run_steps(partial(unbatched, "lm", wait_for_tokens), urgency))
        turns.add_done_callback(self._take_all_turns)
        try:
            yield
        finally:
            turns.cancel()
            self._output.set()

    async def generate(self, request: LmRequest) -> AsyncGenerator[list[int], None]:
        prompt, sampling = request.prompt, request.sampling
        # vLLM checks neither, and an id outside the table would kill it.
        if min(prompt) < 0 or max(prompt) >= self.spec.vocab_size:
            raise EngineError("The LM was given an id outside its table.")
        if len(prompt) + sampling.count > CONTEXT_LENGTH:
            raise EngineError("The LM was given more than its context holds.")
        async with self._slots.take(request.urgency):
            await self._wait_until_ready()
            outputs = self._process.generate(
                prompt, self._params(sampling), _priority(request.urgency()), self._stall_seconds
            )
            with self._turns(request) if self._run_steps else self._busy():
                async with aclosing(outputs):
                    async for output in outputs:
                        self._output.set()
                        self._slots.review()
                        yield output.tokens

    def _params(self, sampling: SamplingParams, logprobs: int | None = None) -> dict[str, Any]:
        """vLLM's own sampling options assume logits as wide as the input table, and some would kill the engine."""
        end = self.spec.speech_vocab
        return {
            "temperature": 0,
            "max_tokens": sampling.count,
            "stop_token_ids": [end, failure_id(end)],
            "logprobs": logprobs,
            "extra_args": {"sampling": asdict(sampling)},
        }

    async def _wait_until_ready(self) -> None:
        self._awaiting_restart += 1
        try:
            while self.alive and not self.ready:
                self._changed.clear()
                await self._changed.wait()
        finally:
            self._awaiting_restart -= 1
        if self._given_up is not None:
            raise EngineError(self._given_up)

    async def _launch(self) -> None:
        await self._process.start()
        await self._check_drift()
        self._checked = self._process
        self._changed.set()

    async def _check_drift(self) -> None:
        """The probe always runs, as the warm-up; judging it is skipped when the same set-up has passed before."""
        tokens: list[int] = []
        logprobs: list[dict[int, float]] = []
        settings, version = self._settings, self._process.version
        for request in drift.PROBE_REQUESTS:
            prompt, params = drift.probe_prompt(self.spec) + tokens, self._params(request, drift.PROBE_LOGPROBS)
            async for output in self._process.generate(prompt, params, 0, _PROBE_SECONDS):
                tokens += output.tokens
                logprobs += output.logprobs

        def judge(verdict: Path) -> None:
            try:
                error, allowed = drift.measure_drift(settings.family, settings.dtype, settings.device, tokens, logprobs)
                finding = f"log-probabilities are off by {error:.2g}, where {allowed:.2g} is allowed"
                if not error <= allowed:
                    raise drift.Drift(f"its {finding}")
            except drift.Drift as problem:
                raise EngineError(
                    f"vLLM {version} with torch {torch.__version__} disagrees with the PyTorch decoder: {problem}. "
                    f"Install a vLLM from {SUPPORTED}, try lm_dtype='float32', or pass use_vllm=False."
                ) from None
            verdict.write_text(finding)

        # With the output itself in the key, a drift that changes no version number is judged too.
        weights = file_identity(settings.family.folder.lm)
        key = [weights, self.spec, version, describe(settings.device), settings.dtype, logprobs]
        self._parity = "passed: " + await off_loop(lambda: self._derived.get("vllm-check", key, judge).read_text())

    async def _supervise(self) -> None:
        restarts: deque[float] = deque(maxlen=MAX_RESTARTS)
        try:
            while True:
                await self._process.died.wait()
                await off_loop(self._process.stop)
                if len(restarts) == MAX_RESTARTS and time.monotonic() - restarts[0] < RESTART_WINDOW_SECONDS:
                    break
                logger.warning("Restarting the vLLM engine: %s.", self._process.cause_of_death)
                restarts.append(time.monotonic())
                self._process = VllmProcess(self._settings, self._derived)
                try:
                    await self._launch()
                except Exception as error:
                    logger.error("%s", error)
                    self._process.die(str(error).rstrip("."))
                    restarts[-1] = math.inf  # failed starts never age out, however long each takes
        finally:  # whatever ends the supervisor, nobody is left waiting for it
            cause = self._process.cause_of_death
            self._given_up = (
                f"The vLLM engine stays down after {len(restarts)} restarts: {cause}. Load the model again."
            )
            self._changed.set()
        logger.error("%s", self._given_up)


def _priority(urgency: Urgency) -> int:
    """vLLM takes the lowest first."""
    return round(1000 * urgency.priority) + (0 if urgency.is_stream else _ONE_SHOT_PRIORITY)

"""The LM on vLLM's async engine, which is checked when it starts and restarted when it dies."""

import asyncio
import logging
import time
import uuid
from collections import deque
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from cosyvoice._threads import off_loop
from cosyvoice.backends.device import describe
from cosyvoice.checkpoint.derived import DerivedFiles, file_identity
from cosyvoice.engine.stages import StageClock
from cosyvoice.errors import EngineError
from cosyvoice.llm.base import CONTEXT_LENGTH, LmRequest
from cosyvoice.llm.layout import IdSpace
from cosyvoice.llm.sampling import Draws, failure_id
from cosyvoice.llm.vllm import drift
from cosyvoice.llm.vllm.process import VllmProcess
from cosyvoice.llm.vllm.settings import VllmSettings, require_vllm

MAX_RESTARTS = 3
RESTART_WINDOW_SECONDS = 600
_PROBE_SECONDS = 600  # the first request may compile kernels

logger = logging.getLogger(__name__)


class VllmQwen2LM:
    def __init__(self, settings: VllmSettings, cache: DerivedFiles, stall_seconds: float, clock: StageClock) -> None:
        require_vllm()
        self.config = settings.folder.config.lm
        self._settings, self._cache, self._stall_seconds, self._clock = settings, cache, stall_seconds, clock
        # vLLM is given no more than it runs at once, so a request that is silent there is stuck, not queued.
        self._slots = asyncio.Semaphore(settings.arguments()["max_num_seqs"])
        self.parity = "not checked yet"
        self._process: VllmProcess | None = None
        self._settled = asyncio.Event()  # running, or given up
        self._died = asyncio.Event()
        self._given_up: str | None = None
        self._supervisor: asyncio.Task[None] | None = None

    @property
    def ready(self) -> bool:
        return self._settled.is_set() and self.alive

    @property
    def alive(self) -> bool:
        return self._given_up is None

    async def start(self) -> None:
        # Reading the weights here first turns a damaged file into our own error, not one in a child's log.
        await off_loop(lambda: drift.decoder_logits(self._settings.folder, [0], 1))
        await self._launch()
        self._supervisor = asyncio.create_task(self._supervise())

    def close(self) -> None:
        if self._process is not None:
            self._process.stop()

    async def generate(self, request: LmRequest) -> AsyncGenerator[list[int], None]:
        prompt, draws = request.prompt, request.draws
        # vLLM checks neither, and an id outside the table would kill it.
        if min(prompt) < 0 or max(prompt) >= IdSpace(self.config).size:
            raise EngineError("The LM was given an id outside its table.")
        if len(prompt) + draws.count > CONTEXT_LENGTH:
            raise EngineError("The LM was given more than its context holds.")
        async with self._slots:
            await self._settled.wait()
            if self._given_up is not None:
                raise EngineError(self._given_up)
            with self._clock.busy("lm"):
                async with aclosing(self._outputs(prompt, draws, self._stall_seconds)) as outputs:
                    async for output in outputs:
                        yield list(output.token_ids)

    async def _outputs(
        self, prompt: list[int], draws: Draws, patience: float, logprobs: int | None = None
    ) -> AsyncGenerator[Any, None]:
        from vllm.sampling_params import RequestOutputKind, SamplingParams
        from vllm.v1.engine.exceptions import EngineDeadError, EngineGenerateError

        process, end = self._process, self.config.speech_vocab
        assert process is not None
        # vLLM's own sampling options assume logits as wide as the input table, and some would kill the engine.
        params = SamplingParams(
            temperature=0,
            max_tokens=draws.count,
            stop_token_ids=[end, failure_id(end)],
            logprobs=logprobs,
            detokenize=False,
            output_kind=RequestOutputKind.DELTA,
            extra_args={"draws": asdict(draws)},
        )
        results = process.engine.generate({"type": "token", "prompt_token_ids": prompt}, params, uuid.uuid4().hex)
        try:
            async with aclosing(results):
                while True:
                    async with asyncio.timeout(patience):
                        result = await anext(results, None)
                    if result is None:
                        return
                    yield result.outputs[0]
        except TimeoutError:
            self._report_death(process)
            process.kill()
            raise EngineError(f"vLLM produced nothing for {patience:g} s, so it is being restarted.") from None
        except EngineDeadError as error:
            self._report_death(process)
            raise EngineError(f"The vLLM engine died: {await off_loop(process.cause_of_death)}.") from error
        except EngineGenerateError as error:
            raise EngineError(f"vLLM failed the request: {error.__cause__!r}") from error

    def _report_death(self, process: VllmProcess) -> None:
        if process is self._process and self.ready:
            self._settled.clear()
            self._died.set()

    async def _launch(self) -> None:
        self._process = VllmProcess(self._settings)
        await asyncio.wrap_future(self._process.launched)
        await self._check_drift(self._process.version)
        self._died.clear()
        self._settled.set()

    async def _check_drift(self, version: str) -> None:
        """The probe always runs, as the warm-up; judging it is skipped when the same set-up has passed before."""
        tokens: list[int] = []
        logprobs: list[dict[int, float]] = []
        prompt, settings = drift.probe_prompt(self.config), self._settings
        async for output in self._outputs(prompt, drift.PROBE_DRAWS, _PROBE_SECONDS, drift.PROBE_LOGPROBS):
            tokens += output.token_ids
            logprobs += [{token: entry.logprob for token, entry in step.items()} for step in output.logprobs]

        def judge(verdict: Path) -> None:
            try:
                error = drift.measure_drift(settings.folder, settings.dtype, tokens, logprobs)
            except drift.Drift as problem:
                raise EngineError(
                    f"vLLM {version} with torch {torch.__version__} disagrees with the PyTorch decoder: {problem}. "
                    "Install a vLLM from 0.32 to 0.35, try lm_dtype='float32', or pass use_vllm=False."
                ) from None
            verdict.write_text(f"passed, with log-probabilities off by {error:.1e} on average")

        # With the output itself in the key, a drift that changes no version number is judged too.
        key = [
            file_identity(settings.folder.lm),
            self.config,
            version,
            describe(settings.device),
            settings.dtype,
            logprobs,
        ]
        self.parity = await off_loop(lambda: self._cache.get("vllm-check", key, judge).read_text())

    async def _supervise(self) -> None:
        restarts: deque[float] = deque(maxlen=MAX_RESTARTS)
        while True:
            assert self._process is not None
            if self.ready:
                await self._wait_for_death(self._process)
            cause = await off_loop(self._process.cause_of_death)
            await self._fail_open_requests()
            await off_loop(self._process.stop)
            if len(restarts) == MAX_RESTARTS and time.monotonic() - restarts[0] < RESTART_WINDOW_SECONDS:
                break
            logger.warning("Restarting the vLLM engine: %s.", cause)
            restarts.append(time.monotonic())
            try:
                await self._launch()
            except EngineError as error:
                logger.error("%s", error)
                restarts[-1] = float("inf")  # failed starts never age out, however long each takes
        self._given_up = f"The vLLM engine stays down after {MAX_RESTARTS} restarts: {cause}. Load the model again."
        logger.error("%s", self._given_up)
        self._settled.set()

    async def _wait_for_death(self, process: VllmProcess) -> None:
        loop, sentinels = asyncio.get_running_loop(), [core.sentinel for core in process.cores()]
        for sentinel in sentinels:
            loop.add_reader(sentinel, self._report_death, process)
        try:
            await self._died.wait()
        finally:
            for sentinel in sentinels:
                loop.remove_reader(sentinel)

    async def _fail_open_requests(self) -> None:
        """vLLM tells its open requests of a death by itself, but only until it is shut down, so do not race it."""
        from vllm.v1.engine.exceptions import EngineDeadError

        assert self._process is not None
        if self._process.engine is not None:
            self._process.engine.output_processor.propagate_error(EngineDeadError())
            await asyncio.sleep(0)

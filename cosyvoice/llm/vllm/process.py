"""One life of the vLLM engine, seen from outside: starting its processes, talking to them, and leaving none behind."""

import asyncio
import itertools
import math
import os
import signal
import socket
import subprocess
import sys
import threading
import time
import warnings
from collections.abc import AsyncGenerator
from contextlib import ExitStack, suppress
from typing import Any

import psutil

from cosyvoice._concurrency import off_loop
from cosyvoice.checkpoint.derived import DerivedFiles
from cosyvoice.errors import CosyVoiceWarning, EngineError
from cosyvoice.llm.vllm import frontend
from cosyvoice.llm.vllm.frontend import Abort, Died, Failed, Generate, Imported, Output, Pause, Started
from cosyvoice.llm.vllm.settings import VllmSettings, untested_version

_EXIT_SECONDS = 2


class VllmProcess:
    """All but `stop` is used on the engine's loop."""

    def __init__(self, settings: VllmSettings, derived: DerivedFiles) -> None:
        self.version = ""
        self.core_pids: list[int] = []
        self.cause_of_death: str | None = None
        self.died = asyncio.Event()
        self._settings, self._derived = settings, derived
        self._frontend: subprocess.Popen[bytes] | None = None
        self._requests: dict[int, asyncio.Queue[Output | Failed | Died]] = {}
        self._request_ids = itertools.count()
        self._running_since = 0.0  # infinite while it is paused
        self._held, self._stopping = ExitStack(), threading.Lock()

    async def start(self) -> None:
        try:
            folder = await off_loop(lambda: str(self._settings.model_folder(self._derived)))
            reader, self._writer = await asyncio.open_connection(sock=self._spawn())
            self._receiver = asyncio.create_task(self._receive(reader, folder, started := asyncio.Event()))
        except Exception as error:
            self.die(f"it did not start: {error}")
            raise EngineError(f"vLLM did not start: {error}") from error
        await started.wait()
        if self.version and (caution := untested_version(self.version)):
            warnings.warn(caution, CosyVoiceWarning, stacklevel=1)
        if self.cause_of_death:
            raise EngineError(f"vLLM {self.version} did not start: {self.cause_of_death}")

    def _spawn(self) -> socket.socket:
        ours, theirs = socket.socketpair()
        self._socket = self._held.enter_context(ours)
        own = {frontend.HOST_VARIABLE: str(os.getpid()), "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
        with theirs:
            self._frontend = subprocess.Popen(
                [sys.executable, "-P", "-m", frontend.__name__, str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=2,  # the caller's standard output may be carrying audio or JSON
                pass_fds=[theirs.fileno()],
                env=self._settings.environment() | os.environ | own,
                start_new_session=True,  # Ctrl-C is for the caller to handle, and one signal reaches all workers
            )
        return ours.dup()

    async def _receive(self, reader: asyncio.StreamReader, folder: str, started: asyncio.Event) -> None:
        try:
            while (message := await frontend.receive(reader)) is not None and not isinstance(message, Died):
                if isinstance(message, Imported):
                    self.version = message.version
                    frontend.send(self._writer, {"model": folder, **self._settings.arguments(self.version)})
                elif isinstance(message, Started):
                    self.core_pids = message.core_pids
                    started.set()
                elif queue := self._requests.get(message.request_id):
                    queue.put_nowait(message)
            self.die(message.cause if message else frontend.cause_of_death(await self._exit_code()))
        except Exception as error:
            self.die(f"{type(error).__name__}: {error}")
        finally:
            self._writer.close()
            self.die("it was stopped")
            started.set()

    async def _exit_code(self) -> int | None:
        if (child := self._frontend) is None:
            return None
        with suppress(subprocess.TimeoutExpired):
            await off_loop(lambda: child.wait(_EXIT_SECONDS))
        return child.returncode

    def die(self, cause: str) -> None:
        """Fail the open requests, and any later one. Only the first cause counts."""
        self.cause_of_death = self.cause_of_death or cause
        self.died.set()
        for queue in self._requests.values():
            queue.put_nowait(Died(self.cause_of_death))

    def set_paused(self, is_paused: bool) -> None:
        if is_paused != (self._running_since == math.inf):
            self._running_since = math.inf if is_paused else time.monotonic()
            frontend.send(self._writer, Pause(is_paused))

    async def _next(self, queue: asyncio.Queue[Output | Failed | Died], patience: float) -> Output | Failed | Died:
        """Silence counts only while it is not paused."""
        while True:
            try:
                async with asyncio.timeout(patience):
                    return await queue.get()
            except TimeoutError:
                if time.monotonic() - self._running_since >= patience:
                    raise

    async def generate(
        self, prompt: list[int], params: dict[str, Any], priority: int, patience: float
    ) -> AsyncGenerator[Output, None]:
        request_id, is_running = next(self._request_ids), True
        queue = self._requests[request_id] = asyncio.Queue()
        try:
            if self.cause_of_death:
                queue.put_nowait(Died(self.cause_of_death))
            frontend.send(self._writer, Generate(request_id, prompt, params, priority))
            while is_running:
                message = await self._next(queue, patience)
                if isinstance(message, Died):
                    raise EngineError(f"The vLLM engine died: {message.cause}.")
                if isinstance(message, Failed):
                    raise EngineError(f"vLLM failed the request: {message.reason}")
                is_running = not message.is_last
                yield message
        except TimeoutError:
            if not self.cause_of_death:
                for pid in self.core_pids:  # or its orderly shutdown would be waited for in vain
                    with suppress(ProcessLookupError):
                        os.kill(pid, signal.SIGKILL)
            self.die(f"it produced nothing for {patience:g} s")
            raise EngineError(f"vLLM produced nothing for {patience:g} s, so it is being restarted.") from None
        finally:
            del self._requests[request_id]
            if is_running:
                frontend.send(self._writer, Abort(request_id))

    def stop(self) -> None:
        """Blocks until every process is gone. A start that is under way is cut short."""
        with self._stopping, self._held:
            child, self._frontend = self._frontend, None
            if child is None:
                return
            descendants = []
            with suppress(psutil.Error):
                descendants = psutil.Process(child.pid).children(recursive=True) if child.poll() is None else []
            with suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)
            with suppress(subprocess.TimeoutExpired):
                child.wait(frontend.SHUTDOWN_SECONDS + _EXIT_SECONDS if self.core_pids else 0)
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(child.pid, signal.SIGKILL)
            child.wait()
            psutil.wait_procs(descendants, timeout=_EXIT_SECONDS)

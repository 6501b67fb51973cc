"""One life of the vLLM engine: starting its processes from any kind of program, and leaving none behind."""

import importlib
import json
import multiprocessing
import os
import signal
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

import psutil

from cosyvoice._environment import environment_defaults
from cosyvoice._threads import in_thread
from cosyvoice.errors import EngineError
from cosyvoice.llm.vllm import child as vllm_child
from cosyvoice.llm.vllm.settings import VllmSettings, warn_if_untested

_SHUTDOWN_SECONDS = 15


class VllmProcess:
    def __init__(self, settings: VllmSettings) -> None:
        self.engine: Any = None  # vLLM's AsyncLLM
        self.version = ""
        self._settings = settings
        self._config_folder = tempfile.TemporaryDirectory(prefix="cosyvoice-vllm-")
        self._cores: list[BaseProcess] = []
        self._cause: str | None = None
        self._strangers: list[BaseProcess] | None = None  # while launching: the children that were there before
        self.launched = in_thread(self._launch, "cosyvoice-vllm-start")

    def _launch(self) -> None:
        settings = self._settings
        Path(self._config_folder.name, "config.json").write_text(json.dumps(settings.model_config()))
        variables = settings.environment() | {vllm_child.PARENT_VARIABLE: str(os.getpid())}
        # Loaded before the variables are set, or the ones meant for vLLM's processes would configure it here too.
        with environment_defaults({}):
            importlib.import_module("torch._dynamo")
        with environment_defaults(variables), _spawnable():
            self._strangers = multiprocessing.active_children()
            try:
                import vllm
                from vllm.engine.arg_utils import AsyncEngineArgs
                from vllm.v1.engine.async_llm import AsyncLLM

                self.version = vllm.__version__
                warn_if_untested(self.version)
                arguments = AsyncEngineArgs(model=self._config_folder.name, **settings.arguments())
                # vLLM would load this at the first request, and its imports set a variable that nothing would undo.
                importlib.import_module("cosyvoice.llm.vllm.sampler")
                self.engine = AsyncLLM.from_engine_args(arguments)
            except Exception as error:
                raise EngineError(f"vLLM {self.version} did not start: {error} (its log is on stderr)") from error
            finally:
                self._cores, self._strangers = self.cores(), None

    def cores(self) -> list[BaseProcess]:
        if (strangers := self._strangers) is None:
            return self._cores
        children = multiprocessing.active_children()
        return [one for one in children if one not in strangers and one.name.startswith(vllm_child.ENGINE_PROCESS)]

    def cause_of_death(self) -> str:
        for core in self._cores:
            core.join(1)
            if core.exitcode is not None and core.exitcode < 0:
                hint = ", as the system does when memory runs out" if core.exitcode == -signal.SIGKILL else ""
                self._cause = self._cause or f"it was ended by {signal.Signals(-core.exitcode).name}{hint}"
        return self._cause or "it failed; its log is on stderr"

    def kill(self) -> None:
        for core in self.cores():
            core.kill()
            if core.pid is not None:
                with suppress(ProcessLookupError, PermissionError):
                    os.killpg(core.pid, signal.SIGKILL)

    def stop(self) -> None:
        """Blocks until every process is gone. A start that is under way is cut short."""
        while not self.launched.done():
            self.kill()
            with suppress(TimeoutError):
                self.launched.exception(0.2)
        workers = []
        for core in self._cores:
            with suppress(psutil.Error):
                workers += psutil.Process(core.pid).children(recursive=True) if core.is_alive() else []
        engine, self.engine = self.engine, None
        try:
            if engine is not None:
                engine.shutdown(timeout=_SHUTDOWN_SECONDS)
        finally:
            self.kill()
            cores, self._cores = self._cores, []
            for core in cores:
                core.join()
            psutil.wait_procs(workers, timeout=2)
            self._config_folder.cleanup()


@contextmanager
def _spawnable() -> Iterator[None]:
    """Let vLLM spawn from a script with no `__main__` guard, and from a daemonic process.

    A spawned child first imports what `__main__.__spec__` names, so that is pointed at a module of ours.
    """
    main, process = sys.modules["__main__"], multiprocessing.current_process()
    spec, daemon = getattr(main, "__spec__", None), process.daemon
    main.__spec__, process.daemon = vllm_child.__spec__, False
    try:
        yield
    finally:
        main.__spec__, process.daemon = spec, daemon

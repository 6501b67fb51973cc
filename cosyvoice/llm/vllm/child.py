"""Runs first in vLLM's processes, in place of the caller's script, and ties the engine's life to its parent's."""

import multiprocessing
import os
import signal
import threading
import time

ENGINE_PROCESS = "EngineCore"
PARENT_VARIABLE = "COSYVOICE_VLLM_PARENT"


def _follow(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.5)
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(10)
    os.killpg(0, signal.SIGKILL)


if __name__ == "__mp_main__" and multiprocessing.current_process().name.startswith(ENGINE_PROCESS):
    # A session of its own: Ctrl-C is for the parent to handle, and one signal reaches all of the engine's workers.
    os.setsid()
    threading.Thread(target=_follow, args=[int(os.environ[PARENT_VARIABLE])], daemon=True).start()

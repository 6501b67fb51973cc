"""The process that holds vLLM's async engine: `python -m cosyvoice.llm.vllm.frontend SOCKET`.

In the caller's own process, vLLM would change the environment and run `__main__` again in each of its children.
"""

import asyncio
import multiprocessing
import os
import pickle
import signal
import socket
import sys
import threading
import time
from typing import Any, NamedTuple

HOST_VARIABLE = "COSYVOICE_VLLM_HOST"  # the id of the process that this one serves
SHUTDOWN_SECONDS = 8
_ENGINE_PROCESS = "EngineCore"


class Generate(NamedTuple):
    request_id: int
    prompt: list[int]
    params: dict[str, Any]  # for vLLM's SamplingParams
    priority: int


class Abort(NamedTuple):
    request_id: int


class Pause(NamedTuple):
    is_paused: bool


class Imported(NamedTuple):
    version: str


class Started(NamedTuple):
    core_pids: list[int]


class Output(NamedTuple):
    request_id: int
    tokens: list[int]
    logprobs: list[dict[int, float]]
    cached_tokens: int
    is_last: bool


class Failed(NamedTuple):
    request_id: int
    reason: str


class Died(NamedTuple):
    cause: str


def send(writer: asyncio.StreamWriter, message: object) -> None:
    data = pickle.dumps(message)
    if not writer.is_closing():
        writer.write(len(data).to_bytes(4) + data)


async def receive(reader: asyncio.StreamReader) -> Any:
    """None once the other side has gone."""
    try:
        return pickle.loads(await reader.readexactly(int.from_bytes(await reader.readexactly(4))))
    except (asyncio.IncompleteReadError, ConnectionError):
        return None


def cause_of_death(exit_code: int | None) -> str:
    if exit_code is None or exit_code >= 0:
        return "it failed; its log is on stderr"
    hint = ", as the system does when memory runs out" if exit_code == -signal.SIGKILL else ""
    return f"it was ended by {signal.Signals(-exit_code).name}{hint}"


async def serve(connection: socket.socket) -> None:
    """The answer to vLLM's version is the engine's arguments. It is shut down when the other side hangs up."""
    reader, writer = await asyncio.open_connection(sock=connection)
    try:
        import vllm
        from vllm.engine.arg_utils import AsyncEngineArgs
        from vllm.v1.engine.async_llm import AsyncLLM

        send(writer, Imported(vllm.__version__))
        engine = AsyncLLM.from_engine_args(AsyncEngineArgs(**await receive(reader)))
    except Exception as error:
        send(writer, Died(f"{error} (its log is on stderr)"))
        return
    loop, requests = asyncio.get_running_loop(), dict[int, asyncio.Task[None]]()
    cores = [child for child in multiprocessing.active_children() if child.name.startswith(_ENGINE_PROCESS)]

    def report_death() -> None:
        for core in cores:
            loop.remove_reader(core.sentinel)
        deadline = time.monotonic() + 1
        while all(core.exitcode is None for core in cores) and time.monotonic() < deadline:
            time.sleep(0.01)  # not `join`, which returns too early if vLLM's own thread is collecting the code
        send(writer, Died(cause_of_death(min((core.exitcode or 0 for core in cores), default=None))))

    async def run(request: Generate) -> None:
        try:
            await _generate(engine, request, writer)
        except Exception as error:
            if engine.errored:
                report_death()
            else:
                send(writer, Failed(request.request_id, repr(error.__cause__ or error)))
        finally:
            requests.pop(request.request_id, None)

    async def follow_pauses() -> None:
        """Apart from the other messages, since a frozen engine never answers."""
        while True:
            is_paused = await switches.get()
            if switches.empty():
                await (
                    engine.pause_generation(mode="keep", clear_cache=False) if is_paused else engine.resume_generation()
                )

    switches = asyncio.Queue[bool]()
    follower = asyncio.create_task(follow_pauses())
    for core in cores:
        loop.add_reader(core.sentinel, report_death)
    send(writer, Started([core.pid for core in cores if core.pid]))
    while (message := await receive(reader)) is not None:
        if isinstance(message, Generate):
            requests[message.request_id] = asyncio.create_task(run(message))
        elif isinstance(message, Pause):
            switches.put_nowait(message.is_paused)
        elif task := requests.pop(message.request_id, None):
            task.cancel()
    follower.cancel()
    engine.shutdown(timeout=SHUTDOWN_SECONDS)


async def _generate(engine: Any, request: Generate, writer: asyncio.StreamWriter) -> None:
    from vllm.sampling_params import RequestOutputKind, SamplingParams

    params = SamplingParams(**request.params, detokenize=False, output_kind=RequestOutputKind.DELTA)
    prompt = {"type": "token", "prompt_token_ids": request.prompt}
    async for result in engine.generate(prompt, params, str(request.request_id), priority=request.priority):
        output = result.outputs[0]
        logprobs = [{token: entry.logprob for token, entry in step.items()} for step in output.logprobs or ()]
        send(
            writer, Output(request.request_id, [*output.token_ids], logprobs, result.num_cached_tokens, result.finished)
        )


def _follow_host() -> None:
    """End every process of the engine if the host is killed. A fork of the host could keep its socket open."""
    import psutil

    try:
        host = psutil.Process(int(os.environ[HOST_VARIABLE]))
        while host.is_running() and host.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.5)
    except psutil.NoSuchProcess:
        pass
    time.sleep(SHUTDOWN_SECONDS)  # for the orderly way
    os.killpg(0, signal.SIGKILL)


if __name__ in ("__main__", "__mp_main__"):  # the second in vLLM's own children
    threading.Thread(target=_follow_host, daemon=True).start()
if __name__ == "__main__":
    from cosyvoice.llm.vllm import frontend  # under its own name, by which messages are pickled

    asyncio.run(frontend.serve(socket.socket(fileno=int(sys.argv[1]))))
    os._exit(0)  # the interpreter's own exit takes seconds, and has nothing left to do

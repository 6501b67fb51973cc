"""Running work side by side, on threads or as tasks.

The threads are daemonic, so nothing stuck can hold up the program's exit.
"""

import asyncio
import threading
from collections.abc import Callable, Collection, Coroutine, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any, TypeVar

T = TypeVar("T")
_CLEAN_UP_SECONDS = 10


def start_thread(work: Callable[[], T], name: str) -> Future[T]:
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()  # so that it is done only when the work is

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name=name, daemon=True).start()
    return future


def run_in_thread(work: Callable[[], T]) -> T:
    """Run PyTorch work on a thread that then ends, and wait for it.

    Each thread that computes keeps an OpenMP team for life. Once the teams outnumber the cores, all of them sleep
    between operations instead of spinning, which can halve the workers' speed on a CPU.
    """
    return start_thread(work, "cosyvoice-task").result()


@contextmanager
def alongside(work: Callable[[], object]) -> Iterator[None]:
    """Run `work` on another thread during the block, and wait for it."""
    future = start_thread(work, "cosyvoice-task")
    try:
        yield
    finally:
        future.result()


async def off_loop(work: Callable[[], T]) -> T:
    return await asyncio.wrap_future(start_thread(work, "cosyvoice-task"))


class LoopThread:
    """An event loop in the background."""

    def __init__(self) -> None:
        self.loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._run, name="cosyvoice-loop", daemon=True)
        self._thread.start()

    def submit(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        return asyncio.run_coroutine_threadsafe(work, self.loop)

    def cancel_tasks(self) -> None:
        """Blocks until their clean-up has run."""
        self.submit(_cancel_others()).result()

    def close(self) -> None:
        self.cancel_tasks()
        self.loop.call_soon_threadsafe(self.loop.stop)
        self._thread.join()

    def _run(self) -> None:
        self.loop.run_forever()
        self.loop.run_until_complete(self.loop.shutdown_asyncgens())
        self.loop.close()


async def _cancel_others() -> None:
    if tasks := asyncio.all_tasks() - {asyncio.current_task()}:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks, timeout=_CLEAN_UP_SECONDS)


async def together(*work: Coroutine[Any, Any, Any]) -> None:
    """Run all to their end. The first error cancels the others, and is raised as it is."""
    try:
        async with asyncio.TaskGroup() as group:
            for coroutine in work:
                group.create_task(coroutine)
    except ExceptionGroup as errors:
        first = errors.exceptions[0]
    else:
        return
    raise first


async def first_of(*work: Coroutine[Any, Any, Any]) -> None:
    """Run all until one ends, stop the others, and raise what that one raised."""
    tasks = [asyncio.create_task(coroutine) for coroutine in work]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        await stop(tasks)
    for task in done:
        task.result()


async def stop(tasks: Collection[asyncio.Task[Any]]) -> None:
    """Cancel the tasks, and wait until they have let go of what they held."""
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)

"""What differs between a CPU, a CUDA card and an Apple GPU."""

import ctypes
import platform
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path

import psutil
import torch

from cosyvoice.errors import InputError

_LM_DTYPES = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}


def choose_device(name: str | torch.device | None) -> torch.device:
    try:
        device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
    except (RuntimeError, TypeError):
        raise InputError(f"{name!r} is not a device. Use 'cpu', 'cuda', 'cuda:N' or 'mps'.") from None
    if device.type == "cuda" and (device.index or 0) < torch.cuda.device_count():
        try:
            return torch.device("cuda", torch.cuda.current_device() if device.index is None else device.index)
        except RuntimeError as error:
            raise InputError(
                f"The device {name!r} cannot be used, as with a driver that is too old: {error}"
            ) from error
    if device.type == "cpu" or (device.type == "mps" and torch.backends.mps.is_available()):
        return device
    raise InputError(f"The device {name!r} is not available to torch {torch.__version__} on this machine.")


def choose_lm_dtype(name: str | torch.dtype | None, device: torch.device) -> torch.dtype:
    if name is None:
        if device.type != "cuda":
            return torch.float32
        return torch.bfloat16 if torch.cuda.get_device_capability(device) >= (8, 0) else torch.float16
    if (dtype := _LM_DTYPES.get(str(name).removeprefix("torch."))) is None:
        raise InputError(f"lm_dtype must be one of {', '.join(_LM_DTYPES)}, not {name!r}.")
    return dtype


def describe(device: torch.device) -> str:
    host = f"{platform.system()} {platform.machine()}"
    if device.type != "cuda":
        return f"{device.type} ({host})"
    major, minor = torch.cuda.get_device_capability(device)
    return f"{torch.cuda.get_device_name(device)} (compute {major}.{minor}, {host})"


def free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    free = psutil.virtual_memory().available
    with suppress(OSError, ValueError):  # a container's limit, which the system's figure ignores
        free = min(free, int(Path("/sys/fs/cgroup/memory.max").read_text()) - psutil.Process().memory_info().rss)
    return max(free, 0)


def card_batch(device: torch.device) -> int:
    """How many requests a CUDA card runs at once. Each takes about 40 MB of working memory."""
    gigabytes = torch.cuda.get_device_properties(device).total_memory / 1e9
    return 64 if gigabytes >= 20 else 32 if gigabytes >= 10 else 16


class Throttle:
    """Keeps a thread one step ahead of the device. With more queued, urgent work could not cut in."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._earlier: torch.cuda.Event | None = None

    def step(self) -> None:
        if self._device.type == "cuda":
            earlier, self._earlier = self._earlier, torch.cuda.current_stream(self._device).record_event()
            if earlier is not None:
                earlier.synchronize()


def own_stream(device: torch.device) -> AbstractContextManager[object]:
    """For the life of a worker thread."""
    if device.type != "cuda":
        return nullcontext()
    torch.cuda.set_device(device)
    return torch.cuda.stream(torch.cuda.Stream(device))


def finish_work(device: torch.device) -> None:
    """Wait for what this thread has queued on the device."""
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()


def release_memory(device: torch.device) -> None:
    """Give freed memory back to the system; both allocators would keep it."""
    if device.type == "cuda":
        torch.cuda.empty_cache()
    trim_heap()


def trim_heap() -> None:
    """glibc keeps the free pages between live allocations, so under mixed load a process seems to leak."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def stream_handle(device: torch.device) -> int:
    """This thread's CUDA stream, for other libraries to queue their work on."""
    return torch.cuda.current_stream(device).cuda_stream if device.type == "cuda" else 0

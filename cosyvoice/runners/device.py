"""What differs between a CPU, a CUDA card and an Apple GPU."""

import ctypes
import math
import mmap
import platform
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path

import psutil
import torch
from torch import Tensor

from cosyvoice.errors import InputError
from cosyvoice.models.cache import BatchShape, CacheSpec, PagedCache, PageSpan

_LM_DTYPES = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}
_LARGEST_KEPT_BUFFER = 31 << 20  # bytes; glibc keeps none of 32 MiB
_TOUCH_EVERY_BYTES = 1024  # under a page of memory, so that PyTorch finds enough elements to share out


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
        # Older cards lack bfloat16, and in float16 the trained LM can overflow.
        has_bfloat16 = device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)
        return torch.bfloat16 if has_bfloat16 else torch.float32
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


def to_host(tensor: Tensor) -> Tensor:
    """From a card through pinned memory, which is several times as fast for audio."""
    return (
        torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True).copy_(tensor) if tensor.is_cuda else tensor.cpu()
    )


def release_memory(device: torch.device) -> None:
    """Give freed memory back to the system; both allocators would keep it."""
    if device.type == "cuda":
        torch.cuda.empty_cache()
    trim_heap()


def trim_heap() -> None:
    """glibc keeps the free pages between live allocations, so under mixed load a process seems to leak."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def keep_freed_buffers() -> None:
    """glibc gives a freed buffer back to the system, to be faulted in again, until it has freed a larger one."""
    bytes(_LARGEST_KEPT_BUFFER)


def stream_handle(device: torch.device) -> int:
    """This thread's CUDA stream, for other libraries to queue their work on."""
    return torch.cuda.current_stream(device).cuda_stream if device.type == "cuda" else 0


class HostCache(PagedCache):
    """In a CPU's memory, which the system backs as it is first written, and can take back page by page."""

    def __init__(self, specs: Mapping[str, CacheSpec], chunk_tokens: int, pages: int, like: Tensor) -> None:
        self._mappings: list[tuple[mmap.mmap, Tensor]] = []
        super().__init__(specs, chunk_tokens, pages, like)

    def _allocate(self, page_shape: tuple[int, ...], dtype: torch.dtype, like: Tensor) -> Tensor:
        if not math.prod(shape := (1 + self.pages, *page_shape)):
            return super()._allocate(page_shape, dtype, like)
        # Not in huge pages: a virtual machine may have returned those to its host, which makes a first write slow.
        memory = mmap.mmap(-1, math.prod(shape) * dtype.itemsize, access=mmap.ACCESS_COPY)
        self._mappings.append((memory, torch.frombuffer(memory, dtype=dtype).view(shape)))
        return self._mappings[-1][1]

    def table(self, spans: Sequence[PageSpan], shape: BatchShape) -> Tensor:
        """New pages are touched here, on all cores. Left to the solver, one core would do it while the others wait."""
        for page in {page for span in spans for page in span.block_table[span.cached :]} - self.resident:
            self.resident.add(page)
            for _, tensor in self._mappings:
                tensor[page].view(-1)[:: _TOUCH_EVERY_BYTES // tensor.itemsize].zero_()
        return super().table(spans, shape)

    def give_back(self, page: int) -> None:
        super().give_back(page)
        for memory, tensor in self._mappings:
            size = tensor[page].nbytes
            start = -(-page * size // mmap.PAGESIZE) * mmap.PAGESIZE
            length = ((page + 1) * size - start) // mmap.PAGESIZE * mmap.PAGESIZE
            if length > 0:
                with suppress(AttributeError, OSError):
                    memory.madvise(mmap.MADV_DONTNEED, start, length)


def new_cache(specs: Mapping[str, CacheSpec], chunk_tokens: int, pages: int, device: torch.device) -> PagedCache:
    kind = HostCache if device.type == "cpu" else PagedCache
    return kind(specs, chunk_tokens, pages, torch.empty(0, device=device))

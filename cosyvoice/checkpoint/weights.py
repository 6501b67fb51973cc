"""Named tensors from a checkpoint file, checked against the shapes that the configuration implies."""

import pickle
import re
import zipfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor

from cosyvoice.checkpoint.derived import DerivedFiles, file_identity, once_per_content
from cosyvoice.checkpoint.folder import remedy
from cosyvoice.errors import ModelError

T = TypeVar("T")

_LARGEST_COPY = 256 << 20  # bytes; only a text table is larger, and few of its rows are ever read
_WEIGHT_NORM_SPELLINGS = [
    ("parametrizations.weight.original0", "parametrizations.weight.original1"),
    ("weight_g", "weight_v"),
]


@dataclass(frozen=True)
class Weights:
    """What a network is built from: a source of tensors by published name and shape, seen under a prefix."""

    source: Callable[[str, tuple[int, ...]], Tensor]
    prefix: str = ""

    def __truediv__(self, name: str | int) -> "Weights":
        return Weights(self.source, f"{self.prefix}{name}.")

    def stored(self, name: str, *shape: int) -> Tensor:
        """The tensor in its stored type, so that a large table stays mapped and unread."""
        return self.source(self.prefix + name, shape)

    def take(self, name: str, *shape: int) -> Tensor:
        return self.stored(name, *shape).float()


def load_tensors(path: Path, *, mapped: bool = True) -> Any:
    """Read a torch file onto the CPU, memory-mapped where its format allows, running none of its code."""
    try:
        if is_archive := zipfile.is_zipfile(path):
            once_per_content("checksums", [path], partial(_check_archive, path))
        return torch.load(path, map_location="cpu", weights_only=True, mmap=mapped and is_archive)
    except pickle.UnpicklingError as error:
        raise ModelError(
            f"{path} is damaged, or holds objects other than tensors, which are not loaded because they can run code. "
            f"Save it again as plain tensors. {remedy(path)}"
        ) from error
    except Exception as error:  # a cut file fails in many ways, by where it was cut
        raise ModelError(f"{path} is truncated or damaged ({error}). {remedy(path)}") from error


def _check_archive(path: Path) -> str:
    """torch stores a CRC with each tensor, but never looks at it."""
    with zipfile.ZipFile(path) as archive:
        for member in archive.infolist():
            if member.CRC:  # none, if saved after `set_crc32_options(False)`
                with archive.open(member) as content:
                    while content.read(1 << 20):
                        pass
    return "passed"


class WeightFile:
    """No tensor that it gives points into the file, whose mapping would crash the process if it were written over."""

    def __init__(self, path: Path) -> None:
        self._path, self._identity = path, file_identity(path)
        self._tensors = _plain_state(path, load_tensors(path))
        self._taken: set[str] = set()

    def build(self, network: Callable[[Weights], T], *, borrowed: bool = False) -> T:
        """Call `network` with these weights, and refuse a file with more layers than it took.

        `borrowed` ones do point into the file, for a caller that at once makes a copy of its own.
        """
        built = network(Weights(partial(self._take, borrowed=borrowed)))
        kinds = {_unnumbered(name) for name in self._taken}
        for name in sorted(self._tensors.keys() - self._taken):
            if _unnumbered(name) in kinds:
                raise self._mismatch(f"has `{name}`, a layer that the configuration does not describe")
        return built

    def _take(self, name: str, shape: tuple[int, ...], borrowed: bool = False) -> Tensor:
        if name not in self._tensors and name.endswith(".weight"):
            stem = name.removesuffix("weight")
            for length_name, direction_name in _WEIGHT_NORM_SPELLINGS:
                if stem + direction_name in self._tensors:
                    direction = self._take(stem + direction_name, shape).float()
                    length = self._take(stem + length_name, (shape[0], 1, 1)).float()
                    return direction * (length / direction.norm(dim=(1, 2), keepdim=True))
        if name not in self._tensors:
            raise self._mismatch(f"lacks the tensor `{name}`")
        tensor = self._tensors[name]
        if tensor.shape != shape:
            raise self._mismatch(f"has `{name}` of shape {tuple(tensor.shape)}, but the configuration implies {shape}")
        self._taken.add(name)
        return tensor.detach() if borrowed else self._own_copy(name, tensor.detach())

    def _own_copy(self, name: str, tensor: Tensor) -> Tensor:
        if tensor.nbytes > _LARGEST_COPY:

            def write(path: Path) -> None:
                path.write_bytes(tensor.contiguous().view(torch.uint8).numpy().data)

            derived = DerivedFiles()
            with suppress(OSError):  # with no room in the cache, it takes memory
                copy = derived.get("table", [self._identity, name], write, lasting=True)
                return torch.from_file(str(copy), False, tensor.numel(), dtype=tensor.dtype).view(tensor.shape)
        return tensor.clone()

    def _mismatch(self, problem: str) -> ModelError:
        return ModelError(
            f"{self._path} {problem}. Use weights and configuration from the same model. {remedy(self._path)}"
        )


def _plain_state(path: Path, loaded: Any) -> dict[str, Tensor]:
    """Undo the wrappings that training adds."""
    if isinstance(loaded, dict) and isinstance(loaded.get("module"), dict):
        loaded = loaded["module"]
    if not isinstance(loaded, dict):
        raise ModelError(f"{path} is not a state dict. {remedy(path)}")
    return {
        name.removeprefix("module.").removeprefix("generator."): value
        for name, value in loaded.items()
        if isinstance(name, str) and isinstance(value, Tensor)
    }


def _unnumbered(name: str) -> str:
    return re.sub(r"\.\d+\.", ".", name)

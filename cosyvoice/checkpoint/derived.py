"""Files derived from a model: exported graphs, TensorRT plans and passed checks. All can be made again."""

import hashlib
import os
import tempfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

import platformdirs
import torch
from filelock import FileLock, Timeout

from cosyvoice._files import atomic_path

DEFAULT_MAX_BYTES = 8 << 30
_MAX_FILES = 256


def file_identity(path: Path) -> tuple[object, ...]:
    """Changes whenever the file is written or replaced, and costs no reading."""
    status = path.stat()
    return str(path.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns


def file_digest(*paths: Path) -> str:
    """By content, so that it is the same on every machine."""
    digests = []
    for path in paths:
        with path.open("rb") as file:
            digests.append(hashlib.file_digest(file, "sha256").digest())
    return hashlib.sha256(b"".join(digests)).hexdigest()


# All of the package, so that no move or new module escapes it; and now, since an upgrade may replace the files of a
# program that is running.
_SOURCE_DIGEST = file_digest(*sorted(Path(__file__).parents[1].rglob("*.py")))


class DerivedFiles:
    def __init__(self, folder: Path | None = None, max_bytes: int = DEFAULT_MAX_BYTES) -> None:
        self._wanted = folder or Path(os.environ.get("COSYVOICE_CACHE") or platformdirs.user_cache_dir("cosyvoice"))
        self._max_bytes = max_bytes
        self._fallback: tempfile.TemporaryDirectory[str] | None = None

    def get(self, kind: str, key: Sequence[object], make: Callable[[Path], None]) -> Path:
        """The file for `key`. If it is missing, `make` writes it, while other processes that want it wait."""
        digest = hashlib.sha256(repr([*key, torch.__version__, _SOURCE_DIGEST]).encode()).hexdigest()
        path = self._folder() / f"{kind}-{digest[:24]}.derived"
        with FileLock(path.with_suffix(".lock")):
            if path.exists():
                path.touch()
            else:
                with atomic_path(path) as scratch:
                    make(scratch)
                self._trim(path)
        return path

    def _folder(self) -> Path:
        with suppress(OSError):
            self._wanted.mkdir(parents=True, exist_ok=True)
            if os.access(self._wanted, os.W_OK):
                return self._wanted
        # A read-only home, as containers often have, costs only the reuse.
        self._fallback = self._fallback or tempfile.TemporaryDirectory(prefix="cosyvoice-cache-")
        return Path(self._fallback.name)

    def _trim(self, keep: Path) -> None:
        """Remove the least recently used files, but none that another process is making or fetching."""
        found = []
        for path in keep.parent.glob("*.derived"):
            with suppress(FileNotFoundError):
                found.append((path.stat(), path))
        total = 0
        for rank, (status, path) in enumerate(sorted(found, key=lambda entry: -entry[0].st_mtime_ns)):
            total += status.st_size
            if path != keep and (total > self._max_bytes or rank >= _MAX_FILES):
                with suppress(Timeout, OSError), FileLock(path.with_suffix(".lock"), timeout=0):
                    path.unlink()
                    path.with_suffix(".lock").unlink()

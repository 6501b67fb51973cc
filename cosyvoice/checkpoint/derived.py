"""Files derived from a model: exported graphs, TensorRT plans and passed checks. All can be made again."""

import hashlib
import os
import tempfile
import zlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

import platformdirs
import torch
from filelock import FileLock, Timeout

from cosyvoice._files import atomic_path

DEFAULT_MAX_BYTES = 8 << 30
_MAX_FILES = 256
WORTH_REMEMBERING = 32 << 20  # bytes; less is read again as quickly as a finding is stored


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


# The packages whose code decides what a derived file holds. They are read now, since an upgrade may replace the files
# of a program that is running.
_MAKERS = ("checkpoint", "llm", "models", "runners")
_SOURCE_DIGEST = file_digest(
    *sorted(path for name in _MAKERS for path in (Path(__file__).parents[1] / name).rglob("*.py"))
)


class DerivedFiles:
    def __init__(self, folder: Path | None = None, max_bytes: int = DEFAULT_MAX_BYTES) -> None:
        self._wanted = folder or Path(os.environ.get("COSYVOICE_CACHE") or platformdirs.user_cache_dir("cosyvoice"))
        self._max_bytes = max_bytes
        self._fallback: tempfile.TemporaryDirectory[str] | None = None

    def get(self, kind: str, key: Sequence[object], make: Callable[[Path], None], *, lasting: bool = False) -> Path:
        """The file for `key`. If it is missing or damaged, `make` writes it, while other processes that want it wait.

        A `lasting` one is the same whichever code makes it, and so outlives an upgrade.
        """
        makers = [] if lasting else [torch.__version__, _SOURCE_DIGEST]
        digest = hashlib.sha256(repr([*key, *makers]).encode()).hexdigest()
        path = self._folder() / f"{kind}-{digest[:24]}.derived"
        with FileLock(path.with_suffix(".lock")):
            if not _is_intact(path):
                with atomic_path(path) as scratch:
                    make(scratch)
                _record(path, _crc(path))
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
                found.append((_last_use(path), path.stat().st_size, path))
        total = 0
        for rank, (_, size, path) in enumerate(sorted(found, reverse=True)):
            total += size
            if path != keep and (total > self._max_bytes or rank >= _MAX_FILES):
                with suppress(Timeout, OSError), FileLock(path.with_suffix(".lock"), timeout=0):
                    for suffix in (".derived", ".sum", ".lock"):
                        path.with_suffix(suffix).unlink(missing_ok=True)


def once_per_content(kind: str, paths: Sequence[Path], find: Callable[[], str]) -> str:
    """What `find` learns by reading these files. For large ones it is remembered until they change."""
    if sum(path.stat().st_size for path in paths) >= WORTH_REMEMBERING:

        def write(finding: Path) -> None:
            finding.write_text(find())

        derived = DerivedFiles()
        with suppress(OSError):  # a full cache costs only the reuse
            return derived.get(kind, [*map(file_identity, paths)], write, lasting=True).read_text()
    return find()


def _is_intact(path: Path) -> bool:
    """The file is read only if it was written to, moved or copied since it was last found whole."""
    try:
        crc, _, identity = path.with_suffix(".sum").read_text(encoding="ascii").partition(" ")
        if identity != ascii(file_identity(path)) and crc != _crc(path):
            return False
    except (OSError, ValueError):
        return False
    with suppress(OSError):
        _record(path, crc)
    return True


def _record(path: Path, crc: str) -> None:
    path.with_suffix(".sum").write_text(f"{crc} {file_identity(path)!a}", encoding="ascii")


def _last_use(path: Path) -> int:
    record = path.with_suffix(".sum")
    return (record if record.exists() else path).stat().st_mtime_ns


def _crc(path: Path) -> str:
    crc = 0
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            crc = zlib.crc32(block, crc)
    return f"{crc:08x}-{path.stat().st_size}"

"""The takes of sentences on disk, a file each, so that none is made twice."""

import json
import os
import uuid
import warnings
import zipfile
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import platformdirs

from cosyvoice._files import atomic_path
from cosyvoice.errors import CosyVoiceWarning, InputError

DEFAULT_GB = 10.0  # 58 hours of speech


class TakeCache:
    """A run adds at most `max_gb`. When it ends, the takes that were used longest ago go, until all fit in that.

    None goes sooner, since a book that is larger than the cache would then push out each take just before its turn.
    """

    def __init__(self, folder: str | os.PathLike[str] | None = None, max_gb: float = DEFAULT_GB) -> None:
        if not 0 <= max_gb <= 1e6:
            raise InputError(f"The cache's size must be from 0 to a million GB, not {max_gb:g}.")
        usual = Path(os.environ.get("COSYVOICE_CACHE") or platformdirs.user_cache_dir("cosyvoice"), "takes")
        self.folder, self._max_bytes = Path(folder or usual).expanduser(), max_gb * 1e9
        self._run, self._added, self._has_warned = uuid.uuid4().hex, 0, False

    def get(self, key: str, *, from_earlier: bool) -> tuple[np.ndarray, dict[str, Any]] | None:
        """Its samples and facts. A damaged one is as good as missing."""
        with suppress(OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile), self._path(key).open("rb") as file:
            saved = np.load(file)
            if (facts := json.loads(saved["facts"].tobytes()))["run"] == self._run or from_earlier:
                with suppress(OSError):
                    os.utime(file.name)
                return saved["samples"], facts
        return None

    def put(self, key: str, samples: np.ndarray, facts: dict[str, Any]) -> None:
        """Speech goes on without a cache that is full or cannot be written."""
        path, encoded = self._path(key), np.frombuffer(json.dumps(facts | {"run": self._run}).encode(), np.uint8)
        try:
            if self._added + samples.nbytes > self._max_bytes:
                raise OSError(f"this run has filled {self._max_bytes / 1e9:g} GB; raise --cache-gb")
            self.folder.mkdir(0o700, parents=True, exist_ok=True)
            path.parent.mkdir(exist_ok=True)
            with atomic_path(path) as scratch, scratch.open("wb") as file:
                np.savez(file, samples=samples, facts=encoded)
                self._added += file.tell()
        except OSError as error:
            with suppress(OSError):
                path.unlink()  # or a take that was replaced would come back
            was_told, self._has_warned = self._has_warned, True
            if not was_told:
                warnings.warn(f"Not all speech is kept for --resume: {error}.", CosyVoiceWarning, stacklevel=1)

    def trim(self, max_bytes: float | None = None) -> int:
        """End a run, and return how many bytes remain. With 0, this clears the cache."""
        self._run, self._added, takes = uuid.uuid4().hex, 0, []
        for path in self.folder.glob("??/*.take"):
            with suppress(OSError):  # another run removed it
                takes.append(((status := path.stat()).st_mtime, status.st_size, str(path)))
        total = sum(size for _, size, _ in takes)
        for _, size, name in sorted(takes):
            with suppress(OSError):
                if total > (self._max_bytes if max_bytes is None else max_bytes):
                    os.unlink(name)
                    total -= size
        return total

    def _path(self, key: str) -> Path:
        return self.folder / key[:2] / f"{key[2:]}.take"

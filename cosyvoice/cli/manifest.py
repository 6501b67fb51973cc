"""What a batch has made, kept so that a run can go on from wherever another was killed."""

import hashlib
import json
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from cosyvoice._files import atomic_path

NAME = "batch-manifest.jsonl"
Entry = dict[str, Any]


class Manifest:
    def __init__(self, folder: Path) -> None:
        self._folder, self._path = folder, folder / NAME
        self._earlier: dict[tuple[str, str, str], Entry] = {}
        for line in self._path.read_bytes().splitlines() if self._path.is_file() else []:
            with suppress(ValueError, LookupError, TypeError):  # cut short by a kill, or of a row with no file
                entry = json.loads(line)
                self._earlier[entry["file"], entry["request"], entry["sha256"]] = entry

    def finished(self, file: str, request: str) -> Entry | None:
        """The entry of a file that was made for this very request, and has not changed since."""
        if not (path := self._folder / file).is_file():
            return None
        return self._earlier.get((file, request, hashlib.sha256(path.read_bytes()).hexdigest()))

    def publish(self, entry: Entry, content: bytes) -> Entry:
        """The entry is written before its file appears, so no file that was finished lacks one."""
        entry = entry | {"sha256": hashlib.sha256(content).hexdigest()}
        with atomic_path(self._folder / entry["file"]) as scratch, self._path.open("ab+") as journal:
            scratch.write_bytes(content)
            if journal.tell() and journal.seek(-1, 2) >= 0 and journal.read(1) != b"\n":
                journal.write(b"\n")
            journal.write(_line(entry))
        return entry

    def rewrite(self, entries: Iterable[Entry]) -> None:
        with atomic_path(self._path) as scratch:
            scratch.write_bytes(b"".join(map(_line, entries)))


def _line(entry: Entry) -> bytes:
    return json.dumps(entry, ensure_ascii=False).encode(errors="backslashreplace") + b"\n"

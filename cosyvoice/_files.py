"""Writing files so that no reader sees half of one, and nothing is lost."""

import errno
import os
import stat
import sys
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from cosyvoice.errors import InputError

if sys.platform != "win32":
    import fcntl

_SCRATCH = ".cosyvoice-{}.part"
_DESCRIPTORS = ("/dev/stdout", "/dev/stderr", "/dev/fd/", "/proc/self/fd/")


@contextmanager
def atomic_path(path: Path) -> Iterator[Path]:
    """Yield a scratch path that becomes `path` if the block succeeds, and is removed if it fails.

    A file that is replaced passes on its permissions. Scratch files that killed processes left beside it are removed.
    """
    path = path.resolve()  # write through a symbolic link, not over it
    earlier = path.stat() if path.exists() else None
    if earlier and not stat.S_ISREG(earlier.st_mode):
        raise OSError(errno.EINVAL, "It is not a plain file", str(path))
    _clear_abandoned(path.parent)
    scratch, claim = _claim_scratch(path.parent, 0o600 if earlier else 0o666)
    try:
        try:
            yield scratch
            with scratch.open("rb+") as written:
                os.fsync(written.fileno())
            if earlier:
                _inherit(earlier, scratch)
        finally:
            if sys.platform == "win32":  # where an open file can be neither moved nor deleted
                os.close(claim)
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)
        if sys.platform != "win32":
            os.close(claim)


def _claim_scratch(folder: Path, mode: int) -> tuple[Path, int]:
    """A new file, and a descriptor that marks it as in use until it is closed or the process ends."""
    while True:
        scratch = folder / _SCRATCH.format(uuid.uuid4().hex)
        claim = os.open(scratch, os.O_RDWR | os.O_CREAT | os.O_EXCL, mode)
        if sys.platform != "win32":
            with suppress(OSError):  # where there are no locks, nothing is cleared either
                fcntl.flock(claim, fcntl.LOCK_EX)
        if scratch.exists():
            return scratch, claim
        os.close(claim)  # another process cleared it before it was locked


def _clear_abandoned(folder: Path) -> None:
    for scratch in folder.glob(_SCRATCH.format("*")):
        with suppress(OSError):
            if sys.platform == "win32":
                scratch.unlink()
            else:
                with scratch.open("rb+") as file:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    scratch.unlink()


def _inherit(earlier: os.stat_result, path: Path) -> None:
    if sys.platform != "win32":
        for owner in ((-1, earlier.st_gid), (earlier.st_uid, -1)):
            with suppress(OSError):  # only root may give a file away
                os.chown(path, *owner)
    with suppress(OSError):  # FAT and some shares have no modes
        path.chmod(stat.S_IMODE(earlier.st_mode))


def is_stream(path: Path) -> bool:
    """Whether `path` is a device, a pipe or an open descriptor, which must be written to and never replaced."""
    # A descriptor that the shell redirected to a file looks like that file.
    if os.path.abspath(path).startswith(_DESCRIPTORS):
        return True
    return os.path.exists(path) and not os.path.isfile(path) and not os.path.isdir(path)


def check_destination(path: Path) -> None:
    """Refuse a path that cannot be written, before any work is spent on its content."""
    if is_stream(path):
        return
    folder = Path(os.path.realpath(path)).parent
    if os.path.isdir(path):
        raise InputError(f"Cannot write {path}: it is a folder. Give a file name.")
    if not os.path.isdir(folder):
        raise InputError(f"Cannot write {path}: the folder {folder} does not exist. Create it first.")
    if not os.access(folder, os.W_OK):
        raise InputError(f"Cannot write {path}: the folder {folder} is read-only. Choose another.")

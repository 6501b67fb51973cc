"""Writing files so that no reader sees half of one, and nothing is lost."""

import errno
import fnmatch
import os
import stat
import sys
import unicodedata
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from cosyvoice.errors import InputError

if sys.platform == "win32":
    from filelock import FileLock
else:
    import fcntl

_SCRATCH = ".cosyvoice-{}.part"
_DESCRIPTORS = ("/dev/stdout", "/dev/stderr", "/dev/fd/", "/proc/self/fd/")
_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_CROWD = 1000  # files in a folder
_crowded: set[Path] = set()


@contextmanager
def atomic_path(path: Path) -> Iterator[Path]:
    """Yield a scratch path that becomes `path` if the block succeeds, and is removed if it fails.

    A file that is replaced passes on its permissions. Scratch files that killed processes left beside it are removed.
    """
    path = path.resolve()  # write through a symbolic link, not over it
    earlier = path.stat() if path.exists() else None
    if earlier and not stat.S_ISREG(earlier.st_mode):
        raise OSError(errno.EINVAL, "It is not a plain file", str(path))
    if path.match(_SCRATCH.format("*")):  # of an outer block, which publishes it
        yield path
        return
    with scratch_path(path, 0o600 if earlier else 0o666, publish=True) as scratch:
        yield scratch
        with scratch.open("rb+") as written:
            os.fsync(written.fileno())
        if earlier:
            _inherit(earlier, scratch)


@contextmanager
def scratch_path(path: Path, mode: int = 0o600, publish: bool = False) -> Iterator[Path]:
    """Yield an empty file beside `path`, which is gone after the block: removed, or else published as `path`."""
    _clear_abandoned(path.parent)
    with naming(path):
        scratch, claim = _claim_scratch(path.parent, mode)
        try:
            try:
                yield scratch
            finally:
                if sys.platform == "win32":  # where an open file can be neither moved nor deleted
                    os.close(claim)
            if publish:
                scratch.replace(path)
        finally:
            scratch.unlink(missing_ok=True)
            if sys.platform != "win32":
                os.close(claim)


@contextmanager
def naming(path: Path) -> Iterator[None]:
    """A full disk's error names no file, or a scratch one. Make it name `path`."""
    try:
        yield
    except OSError as error:
        if error.errno in _FULL and Path(str(error.filename or _SCRATCH.format(""))).match(_SCRATCH.format("*")):
            raise OSError(error.errno, error.strerror, str(path)) from error
        raise


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Hold this from reading a file until it is rewritten, so that no other thread's or process's change is lost."""
    path = path.resolve()
    lock = path.with_name(f".{path.name}.lock")
    if sys.platform == "win32":
        with FileLock(lock):
            yield
        return
    while True:  # FileLock would leave its file in the user's folder here
        with lock.open("a") as file:
            with suppress(OSError):  # some network file systems have no locks
                fcntl.flock(file, fcntl.LOCK_EX)
            if _identity(lock) == _identity(file.fileno()):  # or else its last holder has removed it
                try:
                    yield
                finally:
                    lock.unlink(missing_ok=True)
                return


def _identity(file: str | Path | int) -> tuple[int, int] | None:
    """The same for all names, links and descriptors of one plain file, and None for anything else."""
    with suppress(OSError, ValueError):
        found = os.stat(file if isinstance(file, int) else _resolved(file))
        if stat.S_ISREG(found.st_mode):
            return found.st_dev, found.st_ino
    return None


def _resolved(path: str | Path) -> str:
    return os.path.realpath(os.path.expanduser(path))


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
    """A crowded folder is cleared only once, or filling it would take quadratic time."""
    names: list[str] = []
    with suppress(OSError):
        names = [] if folder in _crowded else os.listdir(folder)
    if len(names) > _CROWD:
        _crowded.add(folder)
    for scratch in map(folder.joinpath, fnmatch.filter(names, _SCRATCH.format("*"))):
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


def is_plain_name(name: str) -> bool:
    """Whether `name` is one file name, not hidden, that every system allows, and this locale too."""
    from pathvalidate import is_valid_filename

    try:
        os.fsencode(name)
        return not name.startswith(".") and is_valid_filename(name, platform="universal", max_len=255)
    except UnicodeError:  # half of a character, or one that the locale lacks
        return False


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


def check_distinct(outputs: Iterable[str | Path | None], inputs: Iterable[str | Path | int | None]) -> None:
    """Refuse an output that is an input or another output, by any name or link. An input may be a descriptor."""
    read = {_identity(file): "standard input" if isinstance(file, int) else file for file in inputs if file is not None}
    written: dict[str, str | Path] = {}
    for path in filter(None, outputs):
        if (identity := _identity(path)) and identity in read:
            raise InputError(f"Writing {path} would replace {read[identity]}, which is an input. Write elsewhere.")
        # These may not exist yet, and some file systems ignore case and the form of accents.
        if (name := unicodedata.normalize("NFC", _resolved(path)).casefold()) in written:
            raise InputError(f"Writing {path} would replace {written[name]}, which is written too. Name them apart.")
        written[name] = path

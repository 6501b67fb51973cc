"""Environment variables for other libraries, without leaving them set for the caller."""

import os
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

_lock = threading.RLock()


@contextmanager
def environment_defaults(defaults: Mapping[str, str | None]) -> Iterator[None]:
    """Set each of these that is unset, until the block ends. None marks one that the library sets by itself.

    No other variable is touched, since another thread may be setting it.
    """
    with _lock:
        ours = {name: value for name, value in defaults.items() if name not in os.environ}
        os.environ.update({name: value for name, value in ours.items() if value is not None})
        try:
            yield
        finally:
            for name, value in ours.items():
                if value in (None, os.environ.get(name)):
                    os.environ.pop(name, None)

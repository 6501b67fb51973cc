"""Private. Audio files in and out, through PyAV, whose every call goes inside `signals_deferred`."""

import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

_ENDINGS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGBREAK") if hasattr(signal, name)]


@contextmanager
def signals_deferred() -> Iterator[None]:
    """Run the handlers of Ctrl-C and its kin only after the block.

    While FFmpeg reads or writes a Python file, a KeyboardInterrupt is dropped along with the bytes, and a SystemExit
    ends the process on the spot, with no clean-up.
    """
    with ExitStack() as arrived, ExitStack() as replaced:
        if threading.current_thread() is threading.main_thread():  # the only one that runs handlers
            for number in _ENDINGS:
                if callable(handler := signal.getsignal(number)):
                    replaced.callback(signal.signal, number, handler)
                    signal.signal(number, lambda *event, handler=handler: arrived.callback(handler, *event))
        yield

"""`cosyvoice serve` in a process of its own, for the tools that time it."""

import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def server(*flags: str) -> Iterator[str]:
    """Its URL, on loopback. It starts with no saved voices, and ends with the block."""
    with tempfile.TemporaryDirectory() as folder, (log := Path(folder, "log")).open("w") as errors:
        command = [sys.executable, "-m", "cosyvoice", "serve", "--host", "127.0.0.1", "--port", "0", *flags]
        with subprocess.Popen(command, stderr=errors, env=os.environ | {"COSYVOICE_VOICES": folder}) as process:
            try:
                while not (found := re.search(r"Listening on (\S+)", log.read_text())):
                    if process.poll() is not None:
                        raise SystemExit(log.read_text())
                    time.sleep(0.02)
                yield found[1]
            finally:
                process.kill()

"""The `cosyvoice` command. Each command's module adds its parser, and imports the heavy parts only when run."""

import argparse
import logging
import signal
import sys
import warnings
from collections.abc import Sequence
from typing import Any

from cosyvoice.cli import batch, bench, doctor, download, evaluate, say, serve, voices
from cosyvoice.errors import CosyVoiceError, InputError

_COMMANDS = [say, batch, voices, download, serve, bench, evaluate, doctor]


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="cosyvoice", description="Text to speech with CosyVoice2.")
    parser.add_argument("-v", "--verbose", action="store_true", help="log what the engine does")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for command in _COMMANDS:
        command.add_parser(commands)
    args = parser.parse_args(argv)

    logger = logging.getLogger("cosyvoice")
    logger.addHandler(logging.StreamHandler())
    logger.setLevel(logging.DEBUG if args.verbose else logging.WARNING)
    warnings.showwarning = _show_warning
    # As an exception, so that half-written files are removed and the engine is closed.
    for ending in {signal.SIGTERM, getattr(signal, "SIGHUP", signal.SIGTERM)}:
        if signal.getsignal(ending) != signal.SIG_IGN:  # as under nohup
            signal.signal(ending, lambda number, _: sys.exit(128 + number))
    try:
        return args.run(args) or 0
    except BrokenPipeError:
        return 128 + 13
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except (CosyVoiceError, OSError) as error:
        if args.verbose:
            raise
        print(f"error: {error}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    print(f"warning: {message}", file=sys.stderr)

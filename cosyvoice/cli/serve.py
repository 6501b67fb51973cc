"""`cosyvoice serve`: its flags, and the settings that they make."""

import argparse
import os
from functools import partial
from importlib.util import find_spec
from typing import Any

from cosyvoice.cli.options import add_model_options, load_model
from cosyvoice.errors import CosyVoiceError
from cosyvoice.server.settings import API_KEY_VARIABLE, Settings

_SERVER_MODULES = ("fastapi", "prometheus_client", "python_multipart", "uvicorn", "websockets")


def add_parser(commands: Any) -> None:
    parser = commands.add_parser("serve", help="serve OpenAI's speech API, a WebSocket and a web page")
    add_model_options(parser)
    add = parser.add_argument
    add("--host", default="127.0.0.1", help="the address to listen on (default: %(default)s, this machine only)")
    add("--port", type=int, default=8000, help="0 picks a free one (default: %(default)s)")
    add("--api-key", metavar="KEY", help=f"require this key (default: ${API_KEY_VARIABLE}, or none)")
    add("--allow-open", action="store_true", help="serve other machines without a key, so that anyone can use it")
    add("--open-listings", action="store_true", help="list models and voices without the key, for Open WebUI")
    add("--allow-origin", action="append", default=[], metavar="ORIGIN", help="let its pages in; may be repeated")
    add("--alias", action="append", default=[], type=_alias, metavar="NAME=VOICE", help="such as nova=me; likewise")
    for flag, kind, default, meaning in [
        ("--max-text-chars", int, Settings.max_text_chars, "the longest text"),
        ("--max-upload-mb", float, Settings.max_upload_mb, "the largest recording, in MiB"),
        ("--max-connections", int, Settings.max_connections, "requests and WebSockets at once"),
        ("--drain-seconds", float, Settings.drain_seconds, "how long speech may go on after SIGTERM"),
    ]:
        add(flag, type=kind, default=default, metavar="N", help=f"{meaning} (default: %(default)s)")
    parser.set_defaults(run=_serve)


def _serve(args: argparse.Namespace) -> None:
    settings = Settings(
        api_key=os.environ.get(API_KEY_VARIABLE) if args.api_key is None else args.api_key,
        allow_open=args.allow_open,
        open_listings=args.open_listings,
        allow_origins=args.allow_origin,
        aliases=dict(args.alias),
        max_text_chars=args.max_text_chars,
        max_upload_mb=args.max_upload_mb,
        max_connections=args.max_connections,
        drain_seconds=args.drain_seconds,
    )
    if missing := [name for name in _SERVER_MODULES if find_spec(name) is None]:
        raise CosyVoiceError(f"The server needs {', '.join(missing)}. Install its extra: pip install '.[server]'")

    from cosyvoice.server.process import serve

    serve(partial(load_model, args), settings, args.host, args.port, verbose=args.verbose)


def _alias(text: str) -> tuple[str, str]:
    name, _, voice = text.partition("=")
    if not (name and voice):
        raise argparse.ArgumentTypeError("expected NAME=VOICE, such as nova=me")
    return name, voice

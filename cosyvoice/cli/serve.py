"""`cosyvoice serve`: its flags, and the settings that they make."""

import argparse
import os
from functools import partial
from importlib.util import find_spec
from typing import Any

from cosyvoice.cli.options import add_model_options, load_model
from cosyvoice.errors import CosyVoiceError, InputError
from cosyvoice.server.settings import LOG_FORMATS, Settings

_SERVER_MODULES = ("fastapi", "prometheus_client", "python_multipart", "uvicorn", "websockets")
_SWITCH = dict.fromkeys(("1", "true", "yes", "on"), True) | dict.fromkeys(("0", "false", "no", "off"), False)
_VARIABLES = (
    "Each flag has a variable, which the flag overrides: COSYVOICE_MAX_CONNECTIONS for --max-connections, and so on. "
    "A switch takes 1 or 0, and a flag that may be repeated takes a list with commas."
)


def add_parser(commands: Any) -> None:
    parser = commands.add_parser(
        "serve", help="serve OpenAI's speech API, a WebSocket and a web page", epilog=_VARIABLES
    )
    add_model_options(parser)
    add = parser.add_argument
    add("--host", default="127.0.0.1", help="the address to listen on (default: %(default)s, this machine only)")
    add("--port", type=int, default=8000, help="0 picks a free one (default: %(default)s)")
    add("--api-key", metavar="KEY", help="require this key; prefer $COSYVOICE_API_KEY, which other users cannot see")
    add("--allow-open", action="store_true", help="serve other machines without a key, so that anyone can use it")
    add("--open-listings", action="store_true", help="list models and voices without the key, for Open WebUI")
    add("--metrics-key", metavar="KEY", help="a key for /metrics alone")
    add("--open-metrics", action="store_true", help="/metrics needs no key")
    add("--request-log", choices=LOG_FORMATS, default="text", help="a line for each request (default: %(default)s)")
    add("--allow-origin", action="append", default=[], metavar="ORIGIN", help="let its pages in; may be repeated")
    add("--alias", action="append", default=[], type=_alias, metavar="NAME=VOICE", help="such as nova=me; likewise")
    for flag, kind, default, meaning in [
        ("--max-text-chars", int, Settings.max_text_chars, "the longest text"),
        ("--max-upload-mb", float, Settings.max_upload_mb, "the largest recording, in MiB"),
        ("--drain-seconds", float, Settings.drain_seconds, "how long speech may go on after SIGTERM"),
    ]:
        add(flag, type=kind, default=default, metavar="N", help=f"{meaning} (default: %(default)s)")
    add("--max-connections", type=int, metavar="N", help="requests and WebSockets at once (default: by the model)")
    parser.set_defaults(run=partial(_serve, _defer_to_variables(parser)))


def _defer_to_variables(parser: argparse.ArgumentParser) -> dict[str, argparse.Action]:
    """The flags whose variables are set. Each loses its default, so that it shows whether it was given."""
    found = {}
    for action in parser._actions:  # noqa: SLF001
        name = "COSYVOICE_" + action.option_strings[-1].removeprefix("--").replace("-", "_").upper()
        if (value := os.environ.get(name)) is None or action.dest == "help":
            continue
        # An empty key is refused later. Kubernetes sets the port's variable to a URL if a service is named cosyvoice.
        if (value or name.endswith("_KEY")) and not (action.dest == "port" and value.startswith("tcp://")):
            action.help = (action.help or "").replace("%(default)s", str(action.default))
            found[name], action.default = action, None
    return found


def _from_variable(name: str, action: argparse.Action) -> Any:
    value, read = os.environ[name], action.type if callable(action.type) else str
    try:
        if action.nargs == 0:
            return _SWITCH[value.lower()]
        if isinstance(action, argparse._AppendAction):  # noqa: SLF001
            return [read(one.strip()) for one in value.split(",")]
        return read(value)
    except (KeyError, ValueError, argparse.ArgumentTypeError) as error:
        reason = "expected 1 or 0" if isinstance(error, KeyError) else error
        raise InputError(f"${name} cannot be used for {action.option_strings[-1]}: {reason}.") from None


def _serve(variables: dict[str, argparse.Action], args: argparse.Namespace) -> None:
    for name, action in variables.items():
        if getattr(args, action.dest) is None:
            setattr(args, action.dest, _from_variable(name, action))
    settings = Settings(
        api_key=args.api_key,
        metrics_key=args.metrics_key,
        open_metrics=args.open_metrics,
        request_log=args.request_log,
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

"""All that programs can be written against, as data. `python -m tests.support.surface` prints it."""

import argparse
import importlib
import inspect
import json
from contextlib import suppress
from unittest import mock

from prometheus_client import generate_latest

import cosyvoice
from cosyvoice.cli.main import main
from cosyvoice.server.app import create_app
from cosyvoice.server.service import Service
from cosyvoice.server.settings import Settings

MODULES = {
    "cosyvoice.cli.cosyvoice": None,
    "cosyvoice.llm.llm_vllm": ["VllmQwen2LM"],
    "cosyvoice.server.ray_serve": None,
    "cosyvoice.utils.common": None,
    "cosyvoice.utils.file_utils": ["load_wav"],
    "cosyvoice": None,
}
OPAQUE = ("VllmQwen2LM", "Voice")  # their names are public, but users do not construct them


def parameters(function):
    return [
        [name, one.kind.name, "required" if one.default is one.empty else repr(one.default)]
        for name, one in inspect.signature(function).parameters.items()
    ]


def names(tts):
    """Each name's parameters, its bases if it is an exception, or None."""
    found = {}
    for module, exported in MODULES.items():
        for name in exported or importlib.import_module(module).__all__:
            found[f"{module}.{name}"] = getattr(importlib.import_module(module), name)
    chunk = list(tts.stream("Hello."))[-1]
    holders = {"tts": tts, "voices": tts.voices, "frontend": tts.frontend, "voice": tts.voices.get("default")}
    for label, holder in (holders | {"chunk": chunk, "audio": tts.speak("")}).items():
        found |= {f"{label}.{name}": getattr(holder, name) for name in dir(holder) if not name.startswith("_")}

    def describe(name, value):
        if isinstance(value, type) and issubclass(value, BaseException):
            return {"bases": sorted(base.__name__ for base in value.__mro__)}
        return {"parameters": parameters(value)} if callable(value) and not name.endswith(OPAQUE) else {}

    return {name: describe(name, value) for name, value in found.items()}


def flags():
    with mock.patch.object(argparse.ArgumentParser, "parse_args", autospec=True, side_effect=SystemExit) as parse:
        with suppress(SystemExit):
            main([])
        return sorted(_flags(parse.call_args.args[0], "cosyvoice"))


def _flags(parser, command):
    positions = 0
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for name, child in action.choices.items():
                yield from _flags(child, f"{command} {name}")
            continue
        positions += not action.option_strings
        for flag in action.option_strings or [f"argument {positions}"]:
            yield f"{command}: {flag}{' switch' if action.nargs == 0 else ''}"
            yield from (f"{command}: {flag} {choice}" for choice in action.choices or ())


def server(tts):
    service = Service(tts, Settings())
    app = create_app(service)
    fields = app.openapi()["components"]["schemas"]
    metrics = generate_latest(service.metrics.registry).decode().splitlines()
    return sorted(
        {
            *_routes(app.routes),
            *(f"{schema}.{name}" for schema in fields for name in fields[schema].get("properties", ())),
            *(line[7:] for line in metrics if line.startswith("# TYPE cosyvoice_") and "_created" not in line),
        }
    )


def _routes(routes):
    for route in routes:
        if inner := getattr(route, "original_router", None):
            yield from _routes(inner.routes)
        else:
            yield from (f"{method} {route.path}" for method in getattr(route, "methods", ["WEBSOCKET"]))


def surface(tts):
    return {"names": names(tts), "flags": flags(), "server": server(tts)}


if __name__ == "__main__":
    with cosyvoice.CosyVoice2("demo") as demo:
        print(json.dumps(surface(demo), indent=1))

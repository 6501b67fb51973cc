"""Errors for the modules of FunAudioLLM/CosyVoice that this package lacks. Each points to the page on moving over."""

import sys
from collections.abc import Callable
from importlib import import_module
from typing import NoReturn

_LACKING_MODULES = {
    "cosyvoice": "bin dataset flow hifigan tokenizer transformer",
    "cosyvoice.cli": "frontend model",
    "cosyvoice.llm": "llm",
    "cosyvoice.utils": "class_utils executor frontend_utils losses mask onnx scheduler train_utils",
}


def lacking_names(module: str, names: str) -> Callable[[str], NoReturn]:
    """A module's `__getattr__`. `from … import` would drop the message of an AttributeError."""

    def refuse(name: str) -> NoReturn:
        if name in names.split():
            raise ImportError(_not_offered(f"{module}.{name}"))
        raise AttributeError(f"module {module!r} has no attribute {name!r}")

    return refuse


def explain_lacking_modules() -> None:
    """End our own packages' search paths with a finder that explains. No other package's imports reach it."""
    sys.path_importer_cache[__file__] = _LastResort()
    for name in _LACKING_MODULES:
        package = import_module(name)
        package.__path__ = [*package.__path__, __file__]


class _LastResort:
    def find_spec(self, module: str, target: object = None) -> None:
        package, _, name = module.rpartition(".")
        if name in _LACKING_MODULES.get(package, "").split():
            raise ModuleNotFoundError(_not_offered(module))


def _not_offered(name: str) -> str:
    return f"{name} is part of FunAudioLLM/CosyVoice, not of cosyvoice-engine. See docs/moving.md in its repository."

"""Opening a model folder: which files it must hold, and its configuration as plain data."""

import json
import math
import re
import reprlib
import shlex
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import yaml

from cosyvoice.errors import ModelError

Hub = Literal["huggingface", "modelscope"]

BACKBONE_FILES = tuple(
    f"CosyVoice-BlankEN/{name}" for name in ("vocab.json", "merges.txt", "tokenizer_config.json", "config.json")
)
VOICES_FILE = "spk2info.pt"  # optional
MODELS_FOLDER = Path("pretrained_models")

CLASS_KEY = "!class"
# Without these, a few lines could stand for more than fits in memory.
_MAX_REFERENCE_DEPTH = 8
_MAX_FACTORS = 4
_MAX_ALIASES = 24
_LARGEST_SIZE = 1 << 24
_MAY_BE_ZERO = {"n_blocks", "nb_harmonics", "num_blocks", "num_mid_blocks", "pre_lookahead_len", "win_size"}


@dataclass(frozen=True)
class Manifest:
    """A model family's files and where they are published: the one list for a folder and for a hub."""

    name: str
    yamls: tuple[str, ...]  # the first that exists is read
    speech_tokenizer: str
    hub_ids: Mapping[Hub, str]
    default_folder: Path
    lm: str = "llm.pt"

    @property
    def weights(self) -> tuple[str, ...]:
        return self.lm, "flow.pt", "hift.pt", self.speech_tokenizer, "campplus.onnx"


class _Reference(str):
    """The text of a `!ref` tag."""


class _DataLoader(yaml.SafeLoader):
    """The tags in a model's yaml name code to run. This runs none."""

    _aliases = 0

    def fetch_alias(self) -> None:
        self._aliases += 1
        if self._aliases > _MAX_ALIASES:
            raise ValueError(f"it has more than {_MAX_ALIASES} aliases")
        super().fetch_alias()


def _construct_tagged(loader: yaml.SafeLoader, tag: str, node: yaml.Node) -> Any:
    if isinstance(node, yaml.MappingNode):
        return {**loader.construct_mapping(node, deep=True), CLASS_KEY: tag.rpartition(".")[2]}
    return _Reference(node.value) if tag == "ref" and isinstance(node, yaml.ScalarNode) else None


_DataLoader.add_multi_constructor("!", _construct_tagged)


class Section:
    """A mapping in a configuration file. References are resolved when read, so training sections are never touched."""

    def __init__(self, file: Path, values: dict[str, Any], root: dict[str, Any] | None = None, path: str = "") -> None:
        self.file = file
        self._values = values
        self._root = values if root is None else root
        self._path = path

    @classmethod
    def from_yaml(cls, file: Path) -> "Section":
        try:
            values = yaml.load(file.read_bytes(), _DataLoader)
        except Exception as error:  # PyYAML lets through whatever a wrong date, number or tag raises
            raise ModelError(f"{file} cannot be read as YAML ({error}). {remedy(file)}") from None
        return cls(file, values if isinstance(values, dict) else {})

    def __contains__(self, key: str) -> bool:
        return key in self._values

    def section(self, key: str, *, optional: bool = False) -> "Section":
        values = self.value(key, {} if optional else None)
        if not isinstance(values, dict):
            raise self._error(key, "should be a section")
        return Section(self.file, values, self._root, f"{self._path}{key}.")

    def value(self, key: str, default: Any = None) -> Any:
        found = self._values.get(key)
        if found is None and default is None:
            raise self._error(key, "is missing")
        return default if found is None else self._resolve(key, found, 0)

    def integer(self, key: str, default: int | None = None) -> int:
        return self._size(key, self.value(key, default), 0 if default == 0 or key in _MAY_BE_ZERO else 1)

    def number(self, key: str, default: float | None = None) -> float:
        found = self.value(key, default)
        with suppress(TypeError, ValueError, OverflowError):
            if math.isfinite(number := float(found)):  # YAML 1.1 reads 1e-06 as a string
                return number
        raise self._error(key, f"should be a number, not {_shown(found)}")

    def sizes(self, key: str, default: list[int] | None = None) -> tuple[Any, ...]:
        """A list as a tuple, as long as `default` if there is one. Dilations come as a list of lists."""
        found = self._list(key, self.value(key, default))
        if default and len(found) != len(default):
            raise self._error(key, f"should have {len(default)} numbers, not {len(found)}")
        if "dilation" in key:
            return tuple(tuple(self._size(key, item) for item in self._list(key, inner)) for inner in found)
        return tuple(self._size(key, item) for item in found)

    def _list(self, key: str, found: Any) -> list[Any]:
        if not isinstance(found, list) or not found:
            raise self._error(key, f"should be a list, not {_shown(found)}")
        return [self._resolve(key, item, 0) for item in found]

    def _size(self, key: str, found: Any, least: int = 1) -> int:
        if type(found) is not int or not least <= found <= _LARGEST_SIZE:
            raise self._error(key, f"should be a whole number from {least} to {_LARGEST_SIZE}, not {_shown(found)}")
        return found

    def _resolve(self, key: str, found: Any, depth: int) -> Any:
        if not isinstance(found, _Reference):
            return found
        factors = []
        for term in map(str.strip, found.split("*", _MAX_FACTORS - 1)):
            name = re.fullmatch(r"<(\w+)>", term)
            if name and name[1] in self._root and depth < _MAX_REFERENCE_DEPTH:
                factors.append(self._resolve(key, self._root[name[1]], depth + 1))
            elif re.fullmatch("[0-9]{1,9}", term):
                factors.append(int(term))
            else:
                raise self._error(key, f"refers to {term}, which cannot be resolved")
        if len(factors) == 1:
            return factors[0]
        if not all(isinstance(factor, int | float) and abs(factor) <= _LARGEST_SIZE for factor in factors):
            raise self._error(key, f"is {found}, which is no product of sizes")
        return math.prod(factors)

    def _error(self, key: str, problem: str) -> ModelError:
        return ModelError(f"{self.file}: `{self._path}{key}` {problem}. Correct it. {remedy(self.file)}")


def _shown(value: Any) -> str:
    try:
        return reprlib.repr(value)
    except ValueError:  # Python prints no integer of thousands of digits
        return "one so large"


class ModelFolder:
    def __init__(self, path: Path, manifest: Manifest, yaml: Section) -> None:
        self.path, self.manifest, self.yaml = path.absolute(), manifest, yaml
        self.lm, self.flow, self.vocoder, self.speech_tokenizer, self.speaker_encoder = (
            _checked(self.path / name) for name in manifest.weights
        )
        self.vocabulary, self.merges, self.tokenizer_config, backbone = (
            _checked(self.path / name) for name in BACKBONE_FILES
        )
        self.backbone = Section(backbone, read_json(backbone))
        self.speakers = self.path / VOICES_FILE


def read_yaml(folder: Path, names: Sequence[str]) -> Section:
    """The first of `names` that the folder holds."""
    name = next((name for name in names if (folder / name).exists()), names[0])
    return Section.from_yaml(_checked(folder.absolute() / name))


def read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (TypeError, ValueError, RecursionError) as error:
        raise ModelError(f"{path} is truncated or damaged ({error}). {remedy(path)}") from None


def _checked(path: Path) -> Path:
    try:
        is_pointer = lfs_pointer(path)
    except FileNotFoundError:
        raise ModelError(f"{path} is missing. {remedy(path)}") from None
    except OSError as error:
        raise ModelError(f"{path} cannot be read: {error.strerror}.") from None
    if is_pointer:
        raise ModelError(f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull` there. {remedy(path)}")
    if not path.stat().st_size and path.name != "merges.txt":  # a tokenizer of single bytes has no merges
        raise ModelError(f"{path} is empty. {remedy(path)}")
    return path


def lfs_pointer(path: Path) -> str:
    """Its text if it is one, and else nothing."""
    with path.open("rb") as file:
        head = file.read(1024)
    return head.decode(errors="replace") if head.startswith(b"version https://git-lfs") else ""


def remedy(path: Path) -> str:
    """A sentence on how to fetch one file of a model folder again: from the same model, and into the same folder."""
    folder = path.parents[1] if "/".join(path.parts[-2:]) in BACKBONE_FILES else path.parent
    names = " ".join([*(one.name for one in folder.glob("*.*")), path.name])
    numbered = re.search(r"\b(?:cosyvoice|speech_tokenizer_v)([2-9])\.(?:yaml|onnx)\b", names)
    if path.name == VOICES_FILE or not (numbered or "cosyvoice.yaml" in names.split()):
        return "Restore it from a copy."  # no hub has the user's voices
    cached = re.search(r"/models(?:--|/)([\w.-]+)--([\w.-]+)/snapshots/\w+$", folder.as_posix())
    model = "/".join(cached.groups()) if cached else f"cosyvoice{numbered[1] if numbered else 2}"
    is_lm = path.suffix == ".pt" and path.name not in ("flow.pt", "hift.pt")
    command = f"{download_command(model, path.name if is_lm else Manifest.lm)} -o {shlex.quote(str(folder))}"
    return f"To get the published file, {'move it away and ' * path.exists()}run `{command}`."


def download_command(model: str, lm_file: str) -> str:
    return shlex.join(["cosyvoice", "download", model, *["--lm-file", lm_file] * (lm_file != Manifest.lm)])

"""A model folder: which files it must hold, and what they say. Nothing is ever written to it."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from cosyvoice.checkpoint.yaml_data import Section
from cosyvoice.errors import ModelError

Hub = Literal["huggingface", "modelscope"]

BACKBONE_FILES = tuple(
    f"CosyVoice-BlankEN/{name}" for name in ("vocab.json", "merges.txt", "tokenizer_config.json", "config.json")
)
VOICES_FILE = "spk2info.pt"  # optional
MODELS_FOLDER = Path("pretrained_models")
_LFS_POINTER = b"version https://git-lfs"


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


def _checked(path: Path) -> Path:
    try:
        with path.open("rb") as file:
            head = file.read(len(_LFS_POINTER))
    except FileNotFoundError:
        raise ModelError(f"{path} is missing. Fetch the model with `cosyvoice download`.") from None
    except OSError as error:
        raise ModelError(f"{path} cannot be read: {error.strerror}.") from None
    if head == _LFS_POINTER:
        raise ModelError(
            f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull` there, or `cosyvoice download`."
        )
    if not head and path.name != "merges.txt":  # a tokenizer of single bytes has no merges
        raise ModelError(f"{path} is empty. Delete it and run `cosyvoice download`.")
    return path


def read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (TypeError, ValueError, RecursionError) as error:
        raise ModelError(f"{path} is truncated or damaged ({error}). Delete it and run `cosyvoice download`.") from None

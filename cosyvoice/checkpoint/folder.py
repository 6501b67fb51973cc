"""A model folder: which files it must hold, and what they say. Nothing is ever written to it."""

import json
from pathlib import Path
from typing import Any

from cosyvoice.checkpoint.yaml_data import Section
from cosyvoice.errors import ModelError
from cosyvoice.models.cosyvoice2.config import read_config, require_cosyvoice2

_LFS_POINTER = b"version https://git-lfs"
_YAML_NAMES = ["cosyvoice2.yaml", "cosyvoice.yaml", "cosyvoice3.yaml"]
_BACKBONE = "CosyVoice-BlankEN"


class ModelFolder:
    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        yaml_name = next((name for name in _YAML_NAMES if (path / name).exists()), _YAML_NAMES[0])
        root = Section.from_yaml(self._file(yaml_name))
        require_cosyvoice2(root)
        self.lm = self._file("llm.pt")
        self.flow = self._file("flow.pt")
        self.vocoder = self._file("hift.pt")
        self.speech_tokenizer = self._file("speech_tokenizer_v2.onnx")
        self.speaker_encoder = self._file("campplus.onnx")
        self.vocabulary = self._file(f"{_BACKBONE}/vocab.json")
        self.merges = self._file(f"{_BACKBONE}/merges.txt", may_be_empty=True)
        self.tokenizer_config = self._file(f"{_BACKBONE}/tokenizer_config.json")
        self.speakers = self.path / "spk2info.pt"  # optional
        backbone = self._file(f"{_BACKBONE}/config.json")
        self.config = read_config(root, Section(backbone, read_json(backbone)))

    def _file(self, name: str, *, may_be_empty: bool = False) -> Path:
        path = self.path / name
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
        if not head and not may_be_empty:
            raise ModelError(f"{path} is empty. Delete it and run `cosyvoice download`.")
        return path


def read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (TypeError, ValueError) as error:
        raise ModelError(f"{path} is truncated or damaged ({error}). Delete it and run `cosyvoice download`.") from None

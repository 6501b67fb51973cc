"""A seeded model on which a request takes milliseconds: the demo's folder, with fewer layers and shorter chunks."""

import json
import math
import re
import shutil
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from cosyvoice._assets import DEMO_MODEL
from cosyvoice.checkpoint.weights import Weights
from cosyvoice.models.cosyvoice2 import CosyVoice2Config
from cosyvoice.models.cosyvoice2.source import build_vocoder
from cosyvoice.models.qwen2 import Decoder
from cosyvoice.models.registry import open_folder

_BACKBONE = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2, "hidden_size": 64}
_YAML = {
    r"\bchunk_size: 25": "chunk_size: 8",
    r"put_size: 96": "put_size: 16",
    r"linear_units: 128": "linear_units: 16",
    r"num_mid_blocks: 1": "num_mid_blocks: 0",
    r"channels: \[128\]": "channels: [16]",
    r"base_channels: 256": "base_channels: 8",
    r"cond_channels: 64": "cond_channels: 8",
    r"nb_harmonics: 39": "nb_harmonics: 1",
}


def make(folder: Path) -> None:
    shutil.copytree(DEMO_MODEL, folder)
    yaml, backbone = folder / "cosyvoice2.yaml", folder / "CosyVoice-BlankEN/config.json"
    for old, new in _YAML.items():
        yaml.write_text(re.sub(old, new, yaml.read_text()))
    backbone.write_text(json.dumps(json.loads(backbone.read_text()) | _BACKBONE))
    files = open_folder(folder).folder
    config = CosyVoice2Config(files.yaml, files.backbone)
    lm = _seeded(lambda weights: (config.lm.embedding_tables(weights), Decoder(weights, config.lm)))
    lm["llm_decoder.bias"][config.lm.speech_vocab] = 30  # it stops as soon as it may
    torch.save(lm, files.lm)
    torch.save(_seeded(lambda weights: config.build_flow(weights, 1, compact_cache=False)), files.flow)
    torch.save(_seeded(lambda weights: build_vocoder(weights, config.vocoder)), files.vocoder)


def _seeded(build: Callable[[Weights], object]) -> dict[str, Tensor]:
    """The tensors that `build` asks for, scaled so that every input leaves its mark on the output."""
    state, generator = {}, torch.Generator().manual_seed(0)

    def draw(name: str, shape: tuple[int, ...]) -> Tensor:
        noise = torch.randn(shape, generator=generator)
        if len(shape) > 1:
            return state.setdefault(name, noise / math.sqrt(math.prod(shape[1:])))
        return state.setdefault(name, noise / 10 + (not name.endswith("bias")))

    build(Weights(draw))
    return state

"""The trained weights as a model folder in the published layout, and the default voice's clip."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from cosyvoice import Voices
from cosyvoice.audio.encode import audio_file
from cosyvoice.checkpoint.weights import Weights
from cosyvoice.models.cosyvoice2.vocoder import Vocoder
from cosyvoice.models.qwen2 import BACKBONE, Decoder
from cosyvoice.voices.store import info_from_voice, write_spk2info
from tools.demo.blueprint import read_blueprint
from tools.demo.corpus import RATE, at_level
from tools.demo.lm_examples import Examples
from tools.demo.train_flow import FlowParameters
from tools.demo.train_lm import LmParameters
from tools.demo.train_prompts import write_prompt_models
from tools.demo.train_vocoder import VocoderParameters
from tools.demo.training import Parameters
from tools.demo.vocabulary import PROMPT_TEXT, VOICES

_MARGIN = RATE // 10  # of silence around a prompt


def _state(parameters: Parameters, build: Callable[[Weights], object]) -> dict[str, Tensor]:
    """Every tensor that `build` asks for."""
    state = {}

    def source(name: str, shape: tuple[int, ...]) -> Tensor:
        state[name] = parameters(name, shape).detach()
        return state[name]

    build(Weights(source))
    return {name: tensor.half().contiguous() for name, tensor in state.items()}


def _with_weight_norm(state: dict[str, Tensor]) -> dict[str, Tensor]:
    """As published, each convolution but those that read the source is a length and a direction."""
    for name in [name for name, tensor in state.items() if tensor.ndim == 3 and "source_downs" not in name]:
        stem, direction = name.removesuffix("weight") + "parametrizations.weight.original", state.pop(name)
        length = direction.float().norm(dim=(1, 2), keepdim=True).half()
        state[f"{stem}0"], state[f"{stem}1"] = length, direction.masked_fill(length == 0, 1)  # zeros have no direction
    return state


def assemble(work: Path) -> None:
    config, folder = read_blueprint(work), work / "model"
    lm = _state(
        LmParameters(work, Examples(work)),
        lambda weights: (config.lm.embedding_tables(weights), Decoder(weights, config.lm)),
    )
    torch.save(lm | {"llm.model.lm_head.weight": lm[f"{BACKBONE}.embed_tokens.weight"]}, folder / "llm.pt")
    torch.save(
        _state(FlowParameters(work), lambda weights: config.build_flow(weights, 1, compact_cache=False)),
        folder / "flow.pt",
    )
    vocoder = _state(VocoderParameters(work), lambda weights: Vocoder(weights, config.vocoder))
    torch.save(_with_weight_norm(vocoder), folder / "hift.pt")
    write_prompt_models(work, folder)

    inputs = Voices(folder)
    clips = {voice: np.pad(at_level(np.load(work / f"prompt-{voice}.npy")), _MARGIN) for voice in VOICES}
    voices = {name: inputs.clone((clip, RATE), PROMPT_TEXT) for name, clip in clips.items()}
    speakers = {name: info_from_voice(voice, inputs._tokenizer) for name, voice in voices.items()}
    write_spk2info(folder / "spk2info.pt", speakers)
    with audio_file(work / "default_voice.flac", RATE) as file:
        file.write(next(iter(clips.values())))
    (work / "default_voice.txt").write_text(f"{PROMPT_TEXT}\n", "utf-8")

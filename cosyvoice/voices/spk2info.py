"""Voices in the three forms that `spk2info.pt` files hold."""

import io
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from cosyvoice._files import atomic_path
from cosyvoice.checkpoint.weights import load_tensors
from cosyvoice.errors import InputError, ModelError
from cosyvoice.text.tokenizer import TextTokenizer
from cosyvoice.voices.voice import Voice, VoicePrompt

SpeakerInfo = dict[str, Any]


def read_spk2info(path: Path) -> dict[str, SpeakerInfo]:
    # Not mapped: `save_spkinfo` may replace the file while these tensors are alive.
    speakers = load_tensors(path, mapped=False)
    if not isinstance(speakers, dict) or not all(isinstance(info, dict) for info in speakers.values()):
        raise ModelError(f"{path} does not map names to voices. Remove it, or replace it with a spk2info.pt.")
    return speakers


def write_spk2info(path: Path, speakers: Mapping[str, SpeakerInfo]) -> None:
    content = io.BytesIO()  # torch's own writing hides the cause of a failure
    torch.save(dict(speakers), content)
    try:
        with atomic_path(path) as scratch:
            scratch.write_bytes(content.getbuffer())
    except OSError as error:
        raise InputError(f"{path} cannot be written: {error.strerror}. Give a writable folder with room.") from error


def voice_from_info(name: str, info: SpeakerInfo, tokenizer: TextTokenizer) -> Voice:
    try:
        if "flow_prompt_speech_token" in info:
            speaker, tokens, mel = info["flow_embedding"], info["flow_prompt_speech_token"], info["prompt_speech_feat"]
            text = info.get("prompt_text")
        elif "prompt_text" in info or "prompt_text_token" in info:
            speaker, tokens, mel = info["embedding"], info["speech_token"], info["speech_feat"]
            text = info.get("prompt_text", info.get("prompt_text_token"))
        else:  # any tokens and mel beside a bare embedding are CosyVoice 1's, and mean nothing here
            speaker = info["flow_embedding" if "flow_embedding" in info else "embedding"]
            tokens, mel, text = [], torch.zeros(1, 0, 0), None
        if text is not None and not isinstance(text, str):
            text = tokenizer.decode(_ids(text))
        tokenizer.encode(text or "")  # refuses what is not text
        frames = torch.as_tensor(mel).flatten(0, -2)
        return Voice(VoicePrompt.aligned(torch.as_tensor(speaker).flatten(), _ids(tokens), frames, None), text or None)
    except (LookupError, TypeError, ValueError, RuntimeError, OverflowError) as error:
        problem = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise InputError(f"The voice {name!r} cannot be used: {problem}") from error


def info_from_voice(voice: Voice, tokenizer: TextTokenizer) -> SpeakerInfo:
    """The form that FunAudioLLM/CosyVoice itself saves."""
    source = voice._prompt
    speaker = source.speaker[None].clone()
    if not source.tokens:
        return {"embedding": speaker}
    tokens = torch.tensor([source.tokens], dtype=torch.int32)
    sequences = {
        "prompt_text": torch.tensor([tokenizer.encode(voice.transcript or "")], dtype=torch.int32),
        "llm_prompt_speech_token": tokens,
        "flow_prompt_speech_token": tokens,
        "prompt_speech_feat": torch.from_numpy(source.mel.numpy()[None].copy()),
    }
    lengths = {f"{key}_len": torch.tensor([value.shape[1]], dtype=torch.int32) for key, value in sequences.items()}
    return sequences | lengths | {"llm_embedding": speaker, "flow_embedding": speaker}


def _ids(values: Any) -> list[int]:
    return torch.as_tensor(values).long().flatten().tolist()

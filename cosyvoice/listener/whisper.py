"""Whisper in small steps, between which a worker can turn to more urgent work."""

import math
import threading
from collections.abc import Generator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cosyvoice.errors import ModelError
from cosyvoice.models.layers import Linear
from cosyvoice.runners.precision import has_bfloat16, pack_matmuls

T = TypeVar("T")
Steps = Generator[None, None, T]

RATE, FRAME_SAMPLES = 16000, 320
FRAME_SECONDS = FRAME_SAMPLES / RATE
MOST_TOKENS = 440
# Generous for speech, and it ends Whisper's own loops early.
_TOKENS_PER_SECOND, _SPARE_TOKENS = 12, 12
# Whisper was trained on 30 s. On a CPU, a clip and this much silence do as well in a third of the time.
_SILENT_FRAMES = 400


@dataclass(frozen=True)
class Encoded:
    states: Tensor  # [1, frames and padding, width]
    frames: int
    prompt: list[int]  # the tokens that name the language and the task


class Whisper:
    def __init__(self, name: str, device: torch.device) -> None:
        """`name` is a hub id or a folder."""
        from transformers import WhisperForConditionalGeneration, WhisperProcessor

        self._device, self._dtype = device, _fast_dtype(device)
        try:
            self._processor = WhisperProcessor.from_pretrained(name)
            self._model = model = WhisperForConditionalGeneration.from_pretrained(name, dtype=self._dtype)
        except (OSError, ValueError) as error:
            raise ModelError(f"The Whisper model {name!r} cannot be loaded: {error}") from error
        self.tokenizer, config, settings = self._processor.tokenizer, model.config, model.generation_config
        self.languages = {tag[2:-2]: id for tag, id in (getattr(settings, "lang_to_id", None) or {}).items()}
        # A fine-tuned model may not name the heads that follow time. They lie in the later layers.
        self._timing_heads = getattr(settings, "alignment_heads", None) or [
            (layer, head)
            for layer in range(config.decoder_layers // 2, config.decoder_layers)
            for head in range(config.decoder_attention_heads)
        ]
        self._end = self.tokenizer.eos_token_id  # all that are not text come after it
        self._unwanted = torch.tensor([id for id in settings.suppress_tokens or () if id < self._end], dtype=torch.long)
        self._decoding = threading.Lock()  # hooks would see another worker's pass too
        if device.type == "cpu":
            _repack(model)
        model.to(device)

    def encode(self, samples: np.ndarray, language: str | None, *, padded: bool = False) -> Steps[Encoded]:
        """Up to 30 s at `RATE`. A language that it does not know is told from the sound."""
        encoder, frames = self._model.model.encoder, max(math.ceil(len(samples) / FRAME_SAMPLES), 1)
        positions = encoder.embed_positions.weight
        if not padded and self._device.type == "cpu":
            positions = positions[: frames + _SILENT_FRAMES]
        mel = self._processor.feature_extractor(
            samples, sampling_rate=RATE, return_tensors="pt", max_length=len(positions) * FRAME_SAMPLES
        ).input_features.to(self._device, self._dtype)
        states = F.gelu(encoder.conv2(F.gelu(encoder.conv1(mel)))).mT + positions
        for layer in encoder.layers:
            yield
            states = layer(states, None)
        yield
        states = encoder.layer_norm(states)
        start, task, untimed = self.tokenizer.convert_tokens_to_ids(
            ["<|startoftranscript|>", "<|transcribe|>", "<|notimestamps|>"]
        )
        if not self.languages:  # a model for English alone
            return Encoded(states, frames, [start, untimed])
        if (tag := self.languages.get(language)) is None:
            tags = [*self.languages.values()]
            tag = tags[int(self._next_logits(states, [start], None)[0][tags].argmax())]
        return Encoded(states, frames, [start, tag, task, untimed])

    def transcribe(self, encoded: Encoded, example: str = "") -> Steps[str]:
        """It follows the style of `example`, which it takes for what was said before."""
        before = self.tokenizer.encode(f"<|startofprev|> {example}", add_special_tokens=False) if example else []
        ids, cache, text = before + encoded.prompt, None, list[int]()
        limit = round(encoded.frames * FRAME_SECONDS * _TOKENS_PER_SECOND) + _SPARE_TOKENS
        for _ in range(min(limit, MOST_TOKENS - len(before))):
            yield
            logits, cache = self._next_logits(encoded.states, ids, cache)
            ids = [int(logits[: self._end + 1].index_fill(0, self._unwanted, -math.inf).argmax())]
            if ids == [self._end]:
                break
            text += ids
        return self.tokenizer.decode(text, clean_up_tokenization_spaces=False).strip()

    def attention(self, encoded: Encoded, ids: Sequence[int]) -> np.ndarray:
        """[ids + 1, frames]: where it listens to predict each id, and then the end."""
        queries: list[Tensor] = []
        with self._decoding, ExitStack() as hooks:
            for layer in self._model.model.decoder.layers:
                project = layer.encoder_attn.q_proj
                hooks.enter_context(project.register_forward_hook(lambda _, __, output: queries.append(output[0])))
            keys = self._decode(encoded.states, [*encoded.prompt, *ids], None).past_key_values.cross_attention_cache
        heads = []
        for layer, head in self._timing_heads:
            key = keys.layers[layer].keys[0, head, : encoded.frames].float()
            query = queries[layer][len(encoded.prompt) - 1 :].unflatten(1, (-1, key.shape[1]))[:, head].float()
            heads.append((query @ key.T / math.sqrt(key.shape[1])).softmax(dim=1))
        return torch.stack(heads).mean(dim=0).cpu().numpy()

    def _decode(self, states: Tensor, ids: list[int], cache: Any) -> Any:
        tokens = torch.tensor([ids], device=self._device)
        return self._model.model.decoder(tokens, encoder_hidden_states=states, past_key_values=cache, use_cache=True)

    def _next_logits(self, states: Tensor, ids: list[int], cache: Any) -> tuple[Tensor, Any]:
        with self._decoding:
            output = self._decode(states, ids, cache)
        return self._model.proj_out(output.last_hidden_state[:, -1])[0].cpu(), output.past_key_values


def _repack(model: nn.Module) -> None:
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if isinstance(child, nn.Linear):
                setattr(parent, name, Linear(child.weight.data, None if child.bias is None else child.bias.data))
    pack_matmuls(model)


def _fast_dtype(device: torch.device) -> torch.dtype:
    if device.type != "cpu":
        return torch.float16
    return torch.bfloat16 if has_bfloat16() else torch.float32

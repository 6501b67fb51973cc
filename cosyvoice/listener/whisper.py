"""Running Whisper for words and their times, in small steps between which a worker can turn to more urgent work."""

import math
import os
import re
import threading
from collections.abc import Callable, Generator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cosyvoice.audio.silence import is_sounding, levels
from cosyvoice.checkpoint.hub import is_hub_id, no_telemetry
from cosyvoice.errors import ModelError
from cosyvoice.models.layers import Linear
from cosyvoice.runners.precision import has_bfloat16, pack_matmuls
from cosyvoice.text.characters import is_unspaced

T = TypeVar("T")
Steps = Generator[None, None, T]

RATE, _FRAME_SAMPLES = 16000, 320
_FRAME_SECONDS = _FRAME_SAMPLES / RATE
_MOST_TOKENS = 440
_ENGLISH_ONLY_TOKENS = 51864  # the vocabulary of the `.en` models; all others have more
# Generous for speech, and it ends Whisper's own loops early.
_TOKENS_PER_SECOND, _SPARE_TOKENS = 12, 12
# Whisper was trained on 30 s. On a CPU, a clip and this much silence do as well in a third of the time.
_SILENT_FRAMES = 400
_STEP_FRAMES, _STEP_TOKENS = 128, 16  # that a CPU takes through a layer, or the decoder, before a stream may cut in
_WINDOW_FRAMES = 1250  # the most that are aligned at once
_USUAL_TOKENS = 320  # in a window of a longer text, which leaves room for speech that is faster than its mean
_TRUSTED_SHARE = 0.75  # of such a window; the words after it are left to the next
_LEAD_FRAMES = 2  # by which a word starts before its first letter is attended to


@dataclass(frozen=True)
class Encoded:
    states: Tensor  # [1, frames and padding, width]
    keys_and_values: Any  # of those states, for each layer of the decoder
    frames: int
    prompt: list[int]  # the tokens that name the language and the task


class Whisper:
    def __init__(self, name: str, device: torch.device) -> None:
        """`name` is a hub id or a folder."""
        self._device, self._dtype = device, _fast_dtype(device)
        try:
            self._processor, model = _find(name, lambda folder: _load(folder, self._dtype, device))
        except Exception as error:  # a damaged file fails in many ways, by which one it is
            raise ModelError(f"The Whisper model {os.fspath(name)!r} cannot be loaded: {error}") from error
        self._model, self.tokenizer = model, self._processor.tokenizer
        config, settings = model.config, model.generation_config
        # From the tokenizer, since a fine-tuned model's settings may name no languages.
        tags = self.tokenizer.get_added_vocab() if config.vocab_size > _ENGLISH_ONLY_TOKENS else {}
        self.languages = {tag[2:-2]: id for tag, id in tags.items() if re.fullmatch(r"<\|[a-z]{2,3}\|>", tag)}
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

    @property
    def _has_slow_layers(self) -> bool:
        return self._device.type == "cpu"

    def encode(self, samples: np.ndarray, language: str | None, *, padded: bool = False) -> Steps[Encoded]:
        """Up to 30 s at `RATE`. A language that it does not know is told from the sound."""
        from transformers import DynamicCache

        encoder, frames = self._model.model.encoder, max(math.ceil(len(samples) / _FRAME_SAMPLES), 1)
        positions = encoder.embed_positions.weight
        if not padded and self._device.type == "cpu":
            positions = positions[: frames + _SILENT_FRAMES]
        mel = self._processor.feature_extractor(
            samples, sampling_rate=RATE, return_tensors="pt", max_length=len(positions) * _FRAME_SAMPLES
        ).input_features.to(self._device, self._dtype)
        yield
        states = F.gelu(encoder.conv1(mel))
        yield
        states = F.gelu(encoder.conv2(states)).mT + positions
        for layer in encoder.layers:
            states = yield from self._encoder_layer(layer, states)
        states, keys_and_values = encoder.layer_norm(states), DynamicCache()
        for index, layer in enumerate(self._model.model.decoder.layers):
            keys_and_values.update(*(yield from self._keys_and_values(layer.encoder_attn, states)), index)
        yield
        start, task, untimed = self.tokenizer.convert_tokens_to_ids(
            ["<|startoftranscript|>", "<|transcribe|>", "<|notimestamps|>"]
        )
        encoded = Encoded(states, keys_and_values, frames, [start, untimed])
        if not self.languages:  # a model for English alone
            return encoded
        if (tag := self.languages.get(language)) is None:
            tags = [*self.languages.values()]
            tag = tags[int(self._next_logits(encoded, [start], None)[0][tags].argmax())]
        return replace(encoded, prompt=[start, tag, task, untimed])

    def _in_blocks(self, work: Callable[[Tensor], Tensor], x: Tensor, frames: int = _STEP_FRAMES) -> Steps[Tensor]:
        """`work` treats each position of [1, positions, width] alone."""
        results = []
        for block in x.split(frames if self._has_slow_layers else x.shape[1], dim=1):
            yield
            results.append(work(block))
        return torch.cat(results, dim=1)

    def _keys_and_values(self, attention: Any, x: Tensor) -> Steps[list[Tensor]]:
        """Each [1, heads, positions, size]."""
        both = yield from self._in_blocks(
            lambda block: torch.cat([attention.k_proj(block), attention.v_proj(block)], dim=2), x, 4 * _STEP_FRAMES
        )
        return [
            part.contiguous() for part in both.unflatten(2, (-1, attention.head_dim)).transpose(1, 2).chunk(2, dim=1)
        ]

    def _encoder_layer(self, layer: Any, states: Tensor) -> Steps[Tensor]:
        """On a CPU, a whole layer would hold up a stream for a tenth of a second or more."""
        if not self._has_slow_layers:
            yield
            return layer(states, None)
        attention = layer.self_attn
        keys, values = yield from self._keys_and_values(attention, layer.self_attn_layer_norm(states))

        def rest(h: Tensor) -> Tensor:
            query = attention.q_proj(layer.self_attn_layer_norm(h)).unflatten(2, (-1, attention.head_dim))
            attended = F.scaled_dot_product_attention(query.transpose(1, 2), keys, values)
            h = h + attention.out_proj(attended.transpose(1, 2).flatten(2))
            return h + layer.fc2(layer.activation_fn(layer.fc1(layer.final_layer_norm(h))))

        return (yield from self._in_blocks(rest, states))

    def transcribe(self, encoded: Encoded, example: str = "") -> Steps[str]:
        """It follows the style of `example`, which it takes for what was said before."""
        before = self.tokenizer.encode(f"<|startofprev|> {example}", add_special_tokens=False) if example else []
        ids, cache, text = before + encoded.prompt, None, list[int]()
        limit = round(encoded.frames * _FRAME_SECONDS * _TOKENS_PER_SECOND) + _SPARE_TOKENS
        for _ in range(min(limit, _MOST_TOKENS - len(before))):
            yield
            logits, cache = self._next_logits(encoded, ids, cache)
            ids = [int(logits[: self._end + 1].index_fill(0, self._unwanted, -math.inf).argmax())]
            if ids == [self._end]:
                break
            text += ids
        return self.tokenizer.decode(text, clean_up_tokenization_spaces=False).strip()

    def attention(self, encoded: Encoded, ids: Sequence[int]) -> Steps[np.ndarray]:
        """[ids + 1, frames]: where it listens to predict each id, and then the end."""
        tokens, layers, cache = [*encoded.prompt, *ids], self._model.model.decoder.layers, None
        queries, size = [list[Tensor]() for _ in layers], _STEP_TOKENS if self._has_slow_layers else len(tokens)
        for start in range(0, len(tokens), size):
            yield
            with self._decoding, ExitStack() as hooks:
                for layer, own in zip(layers, queries, strict=True):
                    keep = partial(lambda own, _, __, output: own.append(output[0]), own)
                    hooks.enter_context(layer.encoder_attn.q_proj.register_forward_hook(keep))
                cache = self._decode(encoded, tokens[start : start + size], cache)[1]
        heads = []
        for layer, head in self._timing_heads:
            yield
            key = encoded.keys_and_values.layers[layer].keys[0, head, : encoded.frames].float()
            query = torch.cat(queries[layer])[len(encoded.prompt) - 1 :].unflatten(1, (-1, key.shape[1]))[:, head]
            heads.append((query.float() @ key.T / math.sqrt(key.shape[1])).softmax(dim=1))
        return torch.stack(heads).mean(dim=0).cpu().numpy()

    def _decode(self, encoded: Encoded, ids: list[int], cache: Any) -> tuple[Tensor, Any]:
        """The hidden states and the cache, which goes by position since transformers 5 has two names for it."""
        from transformers import DynamicCache, EncoderDecoderCache

        tokens, states = torch.tensor([ids], device=self._device), encoded.states
        if cache is None:
            cache = EncoderDecoderCache(DynamicCache(), encoded.keys_and_values)
        return self._model.model.decoder(tokens, None, states, cache, use_cache=True)[:2]

    def _next_logits(self, encoded: Encoded, ids: list[int], cache: Any) -> tuple[Tensor, Any]:
        with self._decoding:
            hidden, cache = self._decode(encoded, ids, cache)
        return self._model.proj_out(hidden[:, -1])[0].cpu(), cache


def _find(name: str, load: Callable[[Path], T]) -> T:
    """Load a folder or a hub id. The network is used only for what is absent.

    transformers is never given the id: it would ask a service of the hub to convert weights of the older format.
    """
    from huggingface_hub import snapshot_download

    if (folder := Path(name).expanduser()).is_dir():
        return load(folder)
    if not is_hub_id(name):
        raise ValueError("there is no such folder.")
    with suppress(OSError, ValueError):  # it is not in the cache, or only in part
        return load(Path(snapshot_download(name, local_files_only=True, allow_patterns="config.json")))
    for weights in (["model.safetensors", "model-*.safetensors"], ["pytorch_model.bin", "pytorch_model-*.bin"]):
        with no_telemetry():
            folder = Path(snapshot_download(name, allow_patterns=["*.json", "*.txt", *weights]))
        if any(path for pattern in weights for path in folder.glob(pattern)):
            break
    return load(folder)


def _load(folder: Path, dtype: torch.dtype, device: torch.device) -> tuple[Any, Any]:
    """The processor and the model. Left alone, transformers makes up an empty tokenizer, and random weights."""
    from transformers import WhisperForConditionalGeneration, WhisperProcessor
    from transformers.utils import logging

    processor = WhisperProcessor.from_pretrained(folder)
    # From the H100 on, PyTorch's fused attention is cuDNN's, which plans anew for each length, and so for each token.
    attention = "sdpa" if device.type == "cpu" else "eager"
    usual = logging.set_tqdm_hook(lambda bar, args, options: bar(*args, **options | {"disable": True}))
    try:
        model, report = WhisperForConditionalGeneration.from_pretrained(
            folder, dtype=dtype, attn_implementation=attention, output_loading_info=True
        )
    finally:
        logging.set_tqdm_hook(usual)
    if report["missing_keys"]:
        raise ValueError(f"its weights lack `{min(report['missing_keys'])}`.")
    vocabulary, config = processor.tokenizer.get_vocab(), model.config
    start = config.decoder_start_token_id
    if vocabulary.get("<|startoftranscript|>") != start or len(vocabulary) < start:
        raise ValueError("its tokenizer files are missing, or are another model's.")
    if processor.feature_extractor.feature_size != config.num_mel_bins:
        raise ValueError("its preprocessor_config.json is another model's.")
    return processor, model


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


class Span(NamedTuple):
    start: float
    end: float
    sound: float  # the seconds of it that are not silent
    letters: int


def align(
    whisper: Whisper, samples: np.ndarray, words: Sequence[str], language: str | None, encoded: Encoded | None = None
) -> Steps[list[Span]]:
    """When each word of a known text is said. `samples` are at `RATE`; `encoded` is all of them, if that is at hand.

    Whisper is made to read the text letter by letter, and the monotonic path through its attention gives the times.
    With its usual tokens a word's start comes 80 to 200 ms early (Yeh, Meng and Tang, 2025: arXiv 2509.09987).
    """
    sounding = is_sounding(levels(samples, _FRAME_SAMPLES))
    if not (words and len(sounding)):
        return [Span(0, 0, 0, 1)] * len(words)
    spelled, starts = [_spelled(whisper, word) for word in words], list[int]()
    begin = 0
    while rest := spelled[len(starts) :]:
        sizes, frames = np.cumsum([len(ids) for ids, _ in rest]), len(sounding) - begin
        is_last = frames <= _WINDOW_FRAMES and sizes[-1] <= _MOST_TOKENS
        if not is_last:
            frames = max(min(_WINDOW_FRAMES, frames * _USUAL_TOKENS // max(sizes[-1], _USUAL_TOKENS)), 1)
            rest = rest[: np.searchsorted(sizes, _MOST_TOKENS, "right")]
        if starts or not is_last or encoded is None:
            window = samples[begin * _FRAME_SAMPLES : (begin + frames) * _FRAME_SAMPLES]
            encoded = yield from whisper.encode(window, language)
        attention = (yield from whisper.attention(encoded, [id for ids, _ in rest for id in ids]))[:, :frames]
        yield
        similarity = attention / np.maximum(np.linalg.norm(attention, axis=0), 1e-20) * sounding[begin:][:frames]
        found = _word_starts(monotonic_path(similarity, to_end=is_last), rest)
        kept = len(found) if is_last else max(sum(start < _TRUSTED_SHARE * frames for start in found) - 1, 1)
        starts += [begin + start for start in found[:kept]]
        begin = min(begin + found[min(kept, len(found) - 1)], len(sounding) - 1)
    starts[:1] = [0] * bool(starts)
    bounds = zip(starts, [*starts[1:], len(sounding)], spelled, strict=True)
    return [_span(sounding, start, max(start, end), len(ids)) for start, end, (ids, _) in bounds]


def _spelled(whisper: Whisper, word: str) -> tuple[list[int], bool]:
    """Its ids, and whether the first is a space."""
    letters = re.sub(r"[^\w' ]|_", "", word.lower()).strip()[: _MOST_TOKENS // 8]
    is_spaced = not is_unspaced(letters[:1])
    by_letter = whisper.tokenizer([*" " * is_spaced, *letters], add_special_tokens=False).input_ids
    return [id for ids in by_letter for id in ids], is_spaced


def monotonic_path(similarity: np.ndarray, *, to_end: bool) -> list[int]:
    """The frame at which each row begins, on the path with the greatest sum. Each frame goes to one row.

    A row may get no frame. Unless `to_end`, those that the path does not reach begin after the last frame.
    """
    rows, frames = similarity.shape
    best, entries = np.full(frames + 1, -np.inf), np.zeros((rows, frames + 1), np.int64)
    best[0], totals = 0, []
    for row in range(rows):  # best[t] is for the rows so far on the first t frames
        sums = np.concatenate([[0], np.cumsum(similarity[row], dtype=np.float64)])
        gains = best - sums
        leading = np.maximum.accumulate(gains)
        entries[row] = np.maximum.accumulate(np.where(gains == leading, np.arange(frames + 1), 0))
        best = leading + sums
        totals.append(best[-1])
    last = rows - 1 if to_end else int(np.argmax(np.array(totals) >= totals[-1] - 1))
    starts, frame = [frames] * rows, frames
    for row in range(last, -1, -1):
        starts[row] = frame = int(entries[row, frame])
    return starts


def _word_starts(path: list[int], spelled: Sequence[tuple[list[int], bool]]) -> list[int]:
    starts, row = [], 0
    for ids, is_spaced in spelled:
        starts.append(max(path[row], path[row + is_spaced] - _LEAD_FRAMES))
        row += len(ids)
    return starts


def _span(sounding: np.ndarray, start: int, end: int, letters: int) -> Span:
    """Without the silence at its ends."""
    found = start + np.flatnonzero(sounding[start:end])
    first, last = (found[0], found[-1] + 1) if len(found) else (start, end)
    return Span(int(first) * _FRAME_SECONDS, int(last) * _FRAME_SECONDS, len(found) * _FRAME_SECONDS, letters)

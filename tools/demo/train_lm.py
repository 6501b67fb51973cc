"""The LM: next speech token, with two extra losses that teach it to keep its place in the text."""

import math
from functools import lru_cache
from pathlib import Path
from random import Random

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from cosyvoice.checkpoint.weights import Weights
from cosyvoice.models.cache import LmCache
from cosyvoice.models.ops import Ops
from cosyvoice.models.qwen2 import Decoder, rotation_table
from tools.demo.blueprint import read_tokenizer
from tools.demo.lm_examples import IGNORED, Example, Examples
from tools.demo.training import Losses, Parameters, train

STEPS = 6000
_BATCH_TOKENS, _POOL_BATCHES = 1500, 16
_COUNTING_LAYER, _POINTING_LAYERS = 2, (3, 4)
_COUNT_PERIODS = (6, 12, 24, 48, 96, 256)


class LmParameters(Parameters):
    """Each table row is a sum of shared parts, so a word is learnt once for all its spellings and steps."""

    def __init__(self, work: Path, examples: Examples) -> None:
        super().__init__(work / "lm.pt")
        parts: dict[object, int] = {}

        def numbered(rows: list[tuple]) -> Tensor:
            return torch.tensor([[parts.setdefault(part, len(parts)) for part in row] for row in rows])

        units = [*examples.table.of.items(), ("END", [0]), ("unused", [0]), ("FILL", [0])]
        steps = [(unit, step, step == len(tokens) - 1) for unit, tokens in units for step in range(len(tokens))]
        tokenizer, text = read_tokenizer(work), []
        for token in range(examples.config.backbone.text_vocab):
            piece, unit = tokenizer.decode([token], skip_special_tokens=False), examples.unit_of.get(token)
            kind = unit or ("fragment" if piece.strip().isalpha() or not piece.isascii() else ("symbol", piece))
            start = piece[0] if piece[0] in " -'" else "letter" if piece[0].isalpha() else "mark"
            text.append((kind, ("text", start, unit is None), ("capital", piece != piece.lower())))
        self._rows = {
            "speech_embedding.weight": numbered([(unit, step, ("last", last)) for unit, step, last in steps]),
            "llm.model.model.embed_tokens.weight": numbered(text),
            "llm_decoder.weight": numbered([(("out", unit), ("out", step)) for unit, step, _ in steps]),
        }
        self._parts = len(parts)

    def initial(self, name: str, shape: tuple[int, ...]) -> Tensor:
        tensor = super().initial(name, shape)
        return tensor * 0.3 if name.endswith(("o_proj.weight", "down_proj.weight", "q_proj.weight")) else tensor

    def __call__(self, name: str, shape: tuple[int, ...]) -> Tensor:
        if name not in self._rows:
            return super().__call__(name, shape)
        table = F.embedding(self._rows[name], self.leaf("embedding_parts", self._parts, shape[1])).sum(1)
        return table * (0.08 if name == "llm_decoder.weight" else 0.5)


def _thinned(example: Example, kept_always: np.ndarray, speech_vocab: int, share: float, seed: int) -> np.ndarray:
    """[tokens, (position, *the example's lists)], with only `share` of the tokens inside words.

    Those are most of a sequence and decide nothing, and the others keep their positions.
    """
    rows = np.array([range(len(example.ids)), *vars(example).values()]).T
    before_text = np.roll(rows[:, 1] >= speech_vocab, -1)  # speech goes on from there
    return rows[kept_always[example.ids] | before_text | (np.random.default_rng(seed).random(len(rows)) < share)]


def _count_code(counts: Tensor) -> Tensor:
    angles = counts[:, None] * (2 * math.pi / torch.tensor(_COUNT_PERIODS))
    return torch.cat([angles.sin(), angles.cos()], dim=1)


def train_lm(work: Path, steps: int, seconds: float) -> bool:
    examples = Examples(work)
    config, parameters = examples.config, LmParameters(work, examples)
    weights = Weights(parameters)
    kept_always = np.arange(config.vocab_size) >= config.speech_vocab
    kept_always[[tokens[-1] for tokens in examples.table.of.values()]] = True

    @lru_cache(1)
    def pool(number: int) -> list[list[np.ndarray]]:
        """Batches of similar lengths. Texts grow longer as training goes on, and sequences fuller."""
        random, done = Random(number), number * _POOL_BATCHES / steps
        most_words, whole_share = min(round(8 + 150 * done), 80), 0.04 if done < 0.7 else 0.2
        drawn, size = [], 0
        while size < _BATCH_TOKENS * _POOL_BATCHES:
            share = 1 if random.random() < whole_share else random.uniform(0.02, 0.15)
            example = examples.draw(random, most_words)
            drawn.append(_thinned(example, kept_always, config.speech_vocab, share, random.getrandbits(32)))
            size += len(drawn[-1])
        batches: list[list[np.ndarray]] = [[] for _ in range(_POOL_BATCHES)]
        filled = 0
        for rows in sorted(drawn, key=len):
            batches[filled * _POOL_BATCHES // size].append(rows)
            filled += len(rows)
        return random.sample([batch or drawn[:8] for batch in batches], _POOL_BATCHES)

    def losses_at(step: int) -> Losses:
        batch = [torch.from_numpy(rows) for rows in pool(step // _POOL_BATCHES)[step % _POOL_BATCHES]]
        padded = torch.nn.utils.rnn.pad_sequence(batch, batch_first=True, padding_value=IGNORED)
        positions, ids, targets, places, progress, pointers = padded.unbind(2)
        choices, pointing = pointers != IGNORED, []

        future = torch.full((ids.shape[1],) * 2, -math.inf, dtype=torch.bfloat16).triu(1)
        pointed = (positions[choices.nonzero()[:, 0]] == pointers[choices][:, None]).int().argmax(dim=1)

        def attend(layer: int, *parts: Tensor) -> Tensor:
            """Written out, since the first head's scores are needed; it also trains faster than the fused kernel."""
            query, key, value = (part.transpose(1, 2) for part in parts)
            scores = query / math.sqrt(config.backbone.head_size) @ key.mT + future
            if layer in _POINTING_LAYERS:
                pointing.append(F.cross_entropy(scores[:, 0][choices], pointed))
            return (scores.softmax(dim=-1) @ value).transpose(1, 2)

        decoder, scored = Decoder(weights, config), targets != IGNORED
        x = F.embedding(ids.clamp(min=0), torch.cat(config.embedding_tables(weights)))
        cache = LmCache(
            config.backbone, rotation_table(config.backbone, int(positions.max()) + 1), positions.clamp(min=0)
        )
        cache.attend = attend
        with torch.autocast("cpu"):
            for index, layer in enumerate(decoder.layers):
                x = layer(x, Ops(), cache)
                if index == _COUNTING_LAYER:
                    counted = F.rms_norm(x, x.shape[2:])
            logits = decoder.head(x[scored][None], Ops())
        surprise, counting = F.cross_entropy(logits, targets[scored], reduction="none"), 0
        for name, counts in [("places", places), ("progress", progress)]:
            probe = parameters.leaf(f"{name}.weight", 2 * len(_COUNT_PERIODS), config.backbone.width)
            known = counts != IGNORED
            counting += F.mse_loss(F.linear(counted[known], probe) / 2, _count_code(counts[known]))
        return {
            "choices": surprise[choices[scored]].mean(),
            "others": surprise[~choices[scored]].mean(),
            "pointing": 0.15 * pointing[0] + 0.35 * pointing[1],
            "counting": counting,
        }

    return train(parameters, losses_at, steps=steps, rate=3e-3, seconds=seconds)

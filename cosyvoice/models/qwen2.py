"""The LM in PyTorch: a Qwen2 decoder between the merged embedding table and the speech head."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cosyvoice.checkpoint.folder import Section
from cosyvoice.checkpoint.weights import WeightFile, Weights
from cosyvoice.models.base import Family, LmPrompt, LmSpec, Qwen2Config, SamplingConfig
from cosyvoice.models.layers import Linear

BACKBONE = "llm.model.model"

# (layer, query, key, value) to the attended values; each is [..., tokens, heads, head size]
Attend = Callable[[int, Tensor, Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class Embedding:
    """The tables stay where they were loaded: few rows of the text table are ever read."""

    tables: list[Tensor]

    def __call__(self, ids: Tensor) -> Tensor:
        rows = torch.zeros(*ids.shape, self.tables[0].shape[1])
        first = 0
        for table in self.tables:
            inside = (ids >= first) & (ids < first + len(table))
            rows[inside] = F.embedding(ids[inside] - first, table).float()
            first += len(table)
        return rows


class Decoder(nn.Module):
    def __init__(self, weights: Weights, spec: LmSpec) -> None:
        super().__init__()
        self.config = config = spec.backbone
        self.layers = nn.ModuleList(Layer(weights, config, index) for index in range(config.layers))
        self.head = Head(weights, spec)

    def forward(self, x: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        """`x` is [..., tokens, width] and `positions` is [tokens]. `head` turns rows of the result into logits."""
        rotation = rotation_at(self.config, positions)
        for layer in self.layers:
            x = layer(x, rotation, attend)
        return x


def rotation_at(config: Qwen2Config, positions: Tensor) -> tuple[Tensor, Tensor]:
    """The cosines and signed sines of the rotary embedding, each [tokens, 1, head size]."""
    exponents = torch.arange(0, config.head_size, 2, device=positions.device) / config.head_size
    angles = positions[:, None, None] * (1 / config.rope_theta**exponents)
    return angles.cos().repeat(1, 1, 2), torch.cat([-angles.sin(), angles.sin()], dim=2)


def attend_causally(layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """An `Attend` with no cache, for whole sequences [batch, tokens, heads, head size]."""
    query, key, value = (part.transpose(1, 2) for part in (query, key, value))
    return F.scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=True).transpose(1, 2)


class Layer(nn.Module):
    def __init__(self, weights: Weights, config: Qwen2Config, index: int) -> None:
        super().__init__()
        weights = weights / BACKBONE / "layers" / index
        width, kv_width, mlp_width = config.width, config.kv_heads * config.head_size, config.mlp_width
        self.config, self.index = config, index
        self.attention_norm = _RmsNorm(weights / "input_layernorm", config)
        self.qkv = Linear.fuse(weights / "self_attn", width, {"q_proj": width, "k_proj": kv_width, "v_proj": kv_width})
        self.attention_output = Linear.load(weights / "self_attn.o_proj", width, width, bias=False)
        self.mlp_norm = _RmsNorm(weights / "post_attention_layernorm", config)
        self.gate = Linear.load(weights / "mlp.gate_proj", width, mlp_width, bias=False)
        self.expand = Linear.load(weights / "mlp.up_proj", width, mlp_width, bias=False)
        self.contract = Linear.load(weights / "mlp.down_proj", mlp_width, width, bias=False)

    def forward(self, x: Tensor, rotation: tuple[Tensor, Tensor], attend: Attend) -> Tensor:
        config, (cos, sin) = self.config, rotation
        heads = self.qkv(self.attention_norm(x)).unflatten(-1, (-1, config.head_size))
        turning, value = heads.split([config.heads + config.kv_heads, config.kv_heads], dim=-2)
        turned = (turning * cos + turning.roll(config.head_size // 2, dims=-1) * sin).to(value.dtype)
        query, key = turned.split([config.heads, config.kv_heads], dim=-2)
        x = x + self.attention_output(attend(self.index, query, key, value).flatten(-2))
        h = self.mlp_norm(x)
        return x + self.contract(F.silu(self.gate(h)) * self.expand(h))


class Head(nn.Module):
    def __init__(self, weights: Weights, spec: LmSpec) -> None:
        super().__init__()
        self.norm = _RmsNorm(weights / BACKBONE / "norm", spec.backbone)
        self.output = Linear(*spec.head(weights))

    def forward(self, x: Tensor) -> Tensor:
        return self.output(self.norm(x)).float()


class _RmsNorm(nn.Module):
    def __init__(self, weights: Weights, config: Qwen2Config) -> None:
        super().__init__()
        self.weight: Tensor
        self.register_buffer("weight", weights.take("weight", config.width))
        self.eps = config.norm_eps

    def forward(self, x: Tensor) -> Tensor:
        return F.rms_norm(x, self.weight.shape, self.weight, self.eps)


END_OF_PROMPT = "<|endofprompt|>"


@dataclass(frozen=True)
class Qwen2LmSpec(ABC):
    """Most of an `LmSpec`. Text ids follow the outputs in the id space."""

    backbone: Qwen2Config
    sampling: SamplingConfig
    speech_vocab: int
    text_group: int
    speech_group: int

    @classmethod
    def read(cls, yaml: Section, backbone: Section) -> Self:
        lm = yaml.section("llm", optional=True)
        sampling = lm.section("sampling", optional=True)
        rope = backbone.section("rope_parameters") if "rope_parameters" in backbone else backbone
        text_group, speech_group = lm.sizes("mix_ratio", [5, 15])
        return cls(
            backbone=Qwen2Config(
                width=backbone.integer("hidden_size"),
                layers=backbone.integer("num_hidden_layers"),
                heads=backbone.integer("num_attention_heads"),
                kv_heads=backbone.integer("num_key_value_heads"),
                mlp_width=backbone.integer("intermediate_size"),
                rope_theta=rope.number("rope_theta"),
                norm_eps=backbone.number("rms_norm_eps"),
                text_vocab=backbone.integer("vocab_size"),
            ),
            sampling=SamplingConfig(
                top_p=sampling.number("top_p", 0.8),
                top_k=sampling.integer("top_k", 25),
                window=sampling.integer("win_size", 10),
                repeat_share=sampling.number("tau_r", 0.1),
            ),
            speech_vocab=lm.integer("speech_token_size", yaml.section("flow").integer("vocab_size")),
            text_group=text_group,
            speech_group=speech_group,
        )

    @property
    @abstractmethod
    def outputs(self) -> int: ...

    @property
    @abstractmethod
    def start(self) -> int:
        """The id that opens a prompt."""

    @property
    @abstractmethod
    def task(self) -> int:
        """The id that says that the text is complete."""

    def text_ids(self, text: Iterable[int]) -> list[int]:
        return [self.outputs + token for token in text]

    def embedding_tables(self, weights: Weights) -> list[Tensor]:
        width = self.backbone.width
        return [
            weights.stored("speech_embedding.weight", self.outputs, width),
            (weights / BACKBONE).stored("embed_tokens.weight", self.backbone.text_vocab, width),
        ]

    def whole_layout(self, prompt: LmPrompt, text: Sequence[int]) -> list[int]:
        return [self.start, *self.text_ids([*prompt.preamble, *prompt.transcript, *text]), self.task, *prompt.speech]

    def interleaved_layout(self, prompt: LmPrompt, text: Sequence[int], drawn: Sequence[int]) -> tuple[list[int], int]:
        words, speech = self.text_ids([*prompt.transcript, *text]), [*prompt.speech, *drawn]
        ids, groups = [self.start, *self.text_ids(prompt.preamble)], len(words) // self.text_group
        for group in range(groups):
            filled = speech[group * self.speech_group : (group + 1) * self.speech_group]
            ids += [*words[group * self.text_group : (group + 1) * self.text_group], *filled]
            if len(filled) < self.speech_group:
                return ids, self.speech_group - len(filled)
        return [*ids, *words[groups * self.text_group :], self.task, *speech[groups * self.speech_group :]], 0


def decoder_logits(family: Family, ids: Sequence[int], last: int) -> Tensor:
    """The logits after each of the `last` ids. Layers are read one at a time, so no second LM is ever held."""
    spec, config = family.lm, family.lm.backbone

    def run(weights: Weights) -> Tensor:
        x = Embedding(spec.embedding_tables(weights))(torch.tensor([ids]))
        rotation = rotation_at(config, torch.arange(len(ids)))
        for index in range(config.layers):
            x = Layer(weights, config, index)(x, rotation, attend_causally)
        return Head(weights, spec)(x[0, -last:])

    return WeightFile(family.folder.lm).build(run)

"""The LM: a Qwen2 decoder between the merged embedding table and the speech head, and the layouts of its prompts."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cosyvoice.checkpoint.folder import Section
from cosyvoice.checkpoint.weights import WeightFile, Weights
from cosyvoice.models.base import Family, LmPrompt, LmSpec, Qwen2Config, SamplingConfig
from cosyvoice.models.cache import LmCache
from cosyvoice.models.layers import Linear, Norm
from cosyvoice.models.ops import Ops, Residual

BACKBONE = "llm.model.model"
END_OF_PROMPT = "<|endofprompt|>"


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
        self.layers = nn.ModuleList(Layer(weights, spec.backbone, index) for index in range(spec.backbone.layers))
        self.head = Head(weights, spec)

    def forward(self, h: Tensor, ops: Ops, cache: LmCache, last: Tensor | None = None) -> Tensor:
        """[rows, tokens, width] to the logits of all tokens in a row, or of those that `last` numbers."""
        for layer in self.layers:
            h = layer(h, ops, cache)
        return self.head(h, ops, last)


class Layer(nn.Module):
    def __init__(self, weights: Weights, config: Qwen2Config, index: int) -> None:
        super().__init__()
        weights = weights / BACKBONE / "layers" / index
        width, kv_width, mlp_width = config.width, config.kv_heads * config.head_size, config.mlp_width
        self.index, self.act = index, nn.SiLU()
        self.attention_norm = Norm(weights / "input_layernorm", width, config.norm_eps, bias=False)
        self.qkv = Linear.fuse(weights / "self_attn", width, {"q_proj": width, "k_proj": kv_width, "v_proj": kv_width})
        self.attention_output = Linear.load(weights / "self_attn.o_proj", width, width, bias=False)
        self.mlp_norm = Norm(weights / "post_attention_layernorm", width, config.norm_eps, bias=False)
        self.gate = Linear.load(weights / "mlp.gate_proj", width, mlp_width, bias=False)
        self.expand = Linear.load(weights / "mlp.up_proj", width, mlp_width, bias=False)
        self.contract = Linear.load(weights / "mlp.down_proj", mlp_width, width, bias=False)

    def forward(self, h: Residual, ops: Ops, cache: LmCache) -> Residual:
        x = ops.lm_attention(ops.linear(h, self.qkv, norm=self.attention_norm), self.index, cache)
        h = ops.linear(x, self.attention_output, residual=h, deferred=True)
        x = ops.linear(h, self.gate, norm=self.mlp_norm, act=self.act, times=self.expand)
        return ops.linear(x, self.contract, residual=h, deferred=True)


class Head(nn.Module):
    def __init__(self, weights: Weights, spec: LmSpec) -> None:
        super().__init__()
        self.norm = Norm(weights / BACKBONE / "norm", spec.backbone.width, spec.backbone.norm_eps, bias=False)
        self.output = Linear(*spec.head(weights))

    def forward(self, h: Residual, ops: Ops, last: Tensor | None = None) -> Tensor:
        x = ops.norm(h, self.norm, self.output.dtype).flatten(0, 1)
        return ops.linear(x if last is None else x[last], self.output, dtype=torch.float32)


def rotation_table(config: Qwen2Config, positions: int) -> Tensor:
    """The rotary embedding: [(cosines, signed sines), positions, head size]."""
    exponents = torch.arange(0, config.head_size, 2) / config.head_size
    angles = torch.arange(positions)[:, None] * (1 / config.rope_theta**exponents)
    return torch.stack([angles.cos().repeat(1, 2), torch.cat([-angles.sin(), angles.sin()], dim=1)])


def decoder_logits(family: Family, ids: Sequence[int], last: int) -> Tensor:
    """The float32 logits after each of the `last` ids. Layers are read one at a time, so no second LM is ever held."""
    spec, config, ops = family.lm, family.lm.backbone, Ops()

    def run(weights: Weights) -> Tensor:
        h = Embedding(spec.embedding_tables(weights))(torch.tensor([ids]))
        cache = LmCache(config, rotation_table(config, len(ids)), torch.arange(len(ids))[None])
        for index in range(config.layers):
            h = Layer(weights, config, index)(h, ops, cache)
        return Head(weights, spec)(h[:, -last:], ops)

    return WeightFile(family.folder.lm).build(run, borrowed=True)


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

"""What the families' LMs share: their sizes, and the two layouts of a prompt."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Self

from torch import Tensor

from cosyvoice.checkpoint.weights import Weights
from cosyvoice.checkpoint.yaml_data import Section
from cosyvoice.models.base import LmPrompt, Qwen2Config, SamplingConfig
from cosyvoice.models.common.qwen2 import BACKBONE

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

"""CosyVoice2 as a `Family`."""

from collections.abc import Sequence
from functools import partial
from typing import ClassVar

from torch import Tensor

from cosyvoice.checkpoint.folder import MODELS_FOLDER, Manifest, ModelFolder, Section
from cosyvoice.checkpoint.weights import WeightFile, Weights
from cosyvoice.models.base import LmSpec, PromptFeatures, Token2Wav
from cosyvoice.models.cosyvoice2.flow import ConformerEncoder, EncoderConfig, UNet, UNetConfig, time_biases
from cosyvoice.models.cosyvoice2.source import build_vocoder
from cosyvoice.models.flow import Flow, FlowConfig
from cosyvoice.models.hift import VocoderConfig
from cosyvoice.models.qwen2 import END_OF_PROMPT, Qwen2LmSpec
from cosyvoice.text.markup import CONTROL_TAGS


class CosyVoice2Lm(Qwen2LmSpec):
    """Its id space: speech ids, END, an unused id and FILL; text ids; START and TASK."""

    interleaves_preamble = False
    default_preamble = ""

    @property
    def outputs(self) -> int:
        return self.speech_vocab + 3

    @property
    def start(self) -> int:
        return self.outputs + self.backbone.text_vocab

    @property
    def task(self) -> int:
        return self.start + 1

    @property
    def vocab_size(self) -> int:
        return self.task + 1

    def embedding_tables(self, weights: Weights) -> list[Tensor]:
        return [*super().embedding_tables(weights), weights.stored("llm_embedding.weight", 2, self.backbone.width)]

    def head(self, weights: Weights) -> tuple[Tensor, Tensor | None]:
        head = weights / "llm_decoder"
        return head.take("weight", self.outputs, self.backbone.width), head.take("bias", self.outputs)

    def instruction_preamble(self, instruction: str) -> str:
        words = instruction.replace(END_OF_PROMPT, "")
        return words + END_OF_PROMPT if words.strip() else ""

    def split_preamble(self, text: str) -> tuple[str, str]:
        return "", text

    def is_spoken(self, drawn: Sequence[int]) -> bool:
        return True


class CosyVoice2Config:
    def __init__(self, yaml: Section, backbone: Section) -> None:
        flow = yaml.section("flow")
        chunk_tokens = flow.section("encoder").integer("static_chunk_size", 0) or yaml.integer("chunk_size", 25)
        self.lm = CosyVoice2Lm.read(yaml, backbone)
        self.flow = FlowConfig.read(flow, chunk_tokens)
        self.encoder = EncoderConfig.read(flow)
        self.estimator = UNetConfig.read(flow.section("decoder").section("estimator"), self.flow.mel_bins)
        self.vocoder = VocoderConfig.read(yaml.section("hift"))
        self.mel = self.vocoder.mel_config(yaml.section("feat_extractor", optional=True), default_high_hz=8000)

    def build_flow(self, weights: Weights, steps: int, compact_cache: bool) -> Flow:
        inner = weights / "decoder.estimator"
        encoder, estimator = (
            ConformerEncoder(weights, self.flow, self.encoder),
            UNet(inner, self.estimator, compact_cache),
        )
        return Flow(weights, self.flow, encoder, estimator, partial(time_biases, inner, self.estimator), steps)


class CosyVoice2Family:
    manifest: ClassVar[Manifest] = Manifest(
        name="CosyVoice2",
        yamls=("cosyvoice2.yaml", "cosyvoice.yaml"),
        speech_tokenizer="speech_tokenizer_v2.onnx",
        hub_ids={"huggingface": "FunAudioLLM/CosyVoice2-0.5B", "modelscope": "iic/CosyVoice2-0.5B"},
        default_folder=MODELS_FOLDER / "CosyVoice2-0.5B",
    )
    flow_class: ClassVar[str] = "CausalMaskedDiffWithXvec"
    tags: ClassVar[tuple[str, ...]] = CONTROL_TAGS
    compact_is_cheap: ClassVar[bool] = True

    def __init__(self, folder: ModelFolder) -> None:
        self.folder = folder
        self.config = config = CosyVoice2Config(folder.yaml, folder.backbone)
        self.lm: LmSpec = config.lm
        self.prompt_features = PromptFeatures(config.mel, config.flow.speaker_size, config.flow.speech_vocab)
        self.geometry = config.vocoder.geometry(config.flow)

    def token2wav(self, solver_steps: int, compact_cache: bool, *, borrowed: bool = False) -> Token2Wav:
        folder, config = self.folder, self.config
        build_flow = partial(config.build_flow, steps=solver_steps, compact_cache=compact_cache)
        flow = WeightFile(folder.flow).build(build_flow, borrowed=borrowed)
        return Token2Wav(flow, WeightFile(folder.vocoder).build(partial(build_vocoder, config=config.vocoder)))

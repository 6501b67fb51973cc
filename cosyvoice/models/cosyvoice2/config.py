"""Every size and setting of a model, read from its folder."""

import math
from dataclasses import dataclass

from cosyvoice.checkpoint.yaml_data import CLASS_KEY, Section
from cosyvoice.errors import ModelError

FRAMES_PER_TOKEN = 2
_OTHER_ARCHITECTURES = {"MaskedDiffWithXvec": "CosyVoice 1", "CausalMaskedDiffWithDiT": "CosyVoice 3"}


@dataclass(frozen=True)
class SamplingConfig:
    top_p: float
    top_k: int
    window: int
    repeat_share: float


@dataclass(frozen=True)
class LmConfig:
    width: int
    layers: int
    heads: int
    kv_heads: int
    mlp_width: int
    rope_theta: float
    norm_eps: float
    text_vocab: int
    speech_vocab: int
    text_group: int
    speech_group: int
    sampling: SamplingConfig

    @property
    def head_size(self) -> int:
        return self.width // self.heads

    @property
    def outputs(self) -> int:
        """Speech ids, then END, an unused id and FILL."""
        return self.speech_vocab + 3


@dataclass(frozen=True)
class EncoderConfig:
    input_width: int
    width: int
    heads: int
    mlp_width: int
    blocks: int
    lookahead: int


@dataclass(frozen=True)
class EstimatorConfig:
    width: int
    heads: int
    head_size: int
    blocks_per_stage: int
    mid_stages: int


@dataclass(frozen=True)
class FlowConfig:
    speech_vocab: int
    speaker_size: int
    mel_bins: int
    chunk_tokens: int
    guidance: float
    encoder: EncoderConfig
    estimator: EstimatorConfig

    @property
    def chunk_frames(self) -> int:
        return self.chunk_tokens * FRAMES_PER_TOKEN


@dataclass(frozen=True)
class VocoderConfig:
    sample_rate: int
    mel_bins: int
    width: int
    pitch_width: int
    harmonics: int
    sine_amplitude: float
    voiced_noise: float
    voiced_threshold: float
    rates: tuple[int, ...]
    rate_kernels: tuple[int, ...]
    fft_size: int
    fft_hop: int
    block_kernels: tuple[int, ...]
    block_dilations: tuple[tuple[int, ...], ...]
    source_kernels: tuple[int, ...]
    source_dilations: tuple[tuple[int, ...], ...]
    slope: float
    limit: float

    @property
    def frame_samples(self) -> int:
        return math.prod(self.rates) * self.fft_hop


@dataclass(frozen=True)
class MelConfig:
    sample_rate: int
    fft_size: int
    hop: int
    bins: int
    low_hz: float
    high_hz: float


@dataclass(frozen=True)
class ModelConfig:
    lm: LmConfig
    flow: FlowConfig
    vocoder: VocoderConfig
    mel: MelConfig


def read_config(root: Section, backbone: Section) -> ModelConfig:
    """`root` is the model's yaml and `backbone` the Qwen2 config.json."""
    flow = _read_flow(root)
    vocoder = _read_vocoder(root.section("hift"))
    mel = root.section("feat_extractor", optional=True)
    return ModelConfig(
        lm=_read_lm(root.section("llm", optional=True), backbone, flow.speech_vocab),
        flow=flow,
        vocoder=vocoder,
        mel=MelConfig(
            sample_rate=vocoder.sample_rate,
            fft_size=mel.integer("n_fft", 4 * vocoder.frame_samples),
            hop=vocoder.frame_samples,
            bins=flow.mel_bins,
            low_hz=mel.number("fmin", 0),
            high_hz=mel.number("fmax", vocoder.sample_rate / 2 if "fmax" in mel else 8000),
        ),
    )


def require_cosyvoice2(root: Section) -> None:
    if other := _OTHER_ARCHITECTURES.get(root.section("flow").value(CLASS_KEY, "")):
        raise ModelError(
            f"{root.file} describes a {other} model, which is another architecture. "
            "This library runs CosyVoice2: fetch it with `cosyvoice download`."
        )


def _read_lm(lm: Section, backbone: Section, speech_vocab: int) -> LmConfig:
    sampling = lm.section("sampling", optional=True)
    rope = backbone.section("rope_parameters") if "rope_parameters" in backbone else backbone
    text_group, speech_group = lm.sizes("mix_ratio", [5, 15])
    return LmConfig(
        width=backbone.integer("hidden_size"),
        layers=backbone.integer("num_hidden_layers"),
        heads=backbone.integer("num_attention_heads"),
        kv_heads=backbone.integer("num_key_value_heads"),
        mlp_width=backbone.integer("intermediate_size"),
        rope_theta=rope.number("rope_theta"),
        norm_eps=backbone.number("rms_norm_eps"),
        text_vocab=backbone.integer("vocab_size"),
        speech_vocab=lm.integer("speech_token_size", speech_vocab),
        text_group=text_group,
        speech_group=speech_group,
        sampling=SamplingConfig(
            top_p=sampling.number("top_p", 0.8),
            top_k=sampling.integer("top_k", 25),
            window=sampling.integer("win_size", 10),
            repeat_share=sampling.number("tau_r", 0.1),
        ),
    )


def _read_flow(root: Section) -> FlowConfig:
    flow = root.section("flow")
    encoder, decoder = flow.section("encoder"), flow.section("decoder")
    estimator = decoder.section("estimator")
    return FlowConfig(
        speech_vocab=flow.integer("vocab_size"),
        speaker_size=flow.integer("spk_embed_dim"),
        mel_bins=flow.integer("output_size"),
        chunk_tokens=encoder.integer("static_chunk_size", 0) or root.integer("chunk_size", 25),
        guidance=decoder.section("cfm_params").section("content").number("inference_cfg_rate"),
        encoder=EncoderConfig(
            input_width=flow.integer("input_size"),
            width=encoder.integer("output_size"),
            heads=encoder.integer("attention_heads"),
            mlp_width=encoder.integer("linear_units"),
            blocks=encoder.integer("num_blocks"),
            lookahead=flow.integer("pre_lookahead_len", 3),
        ),
        estimator=EstimatorConfig(
            width=estimator.sizes("channels")[0],
            heads=estimator.integer("num_heads"),
            head_size=estimator.integer("attention_head_dim"),
            blocks_per_stage=estimator.integer("n_blocks"),
            mid_stages=estimator.integer("num_mid_blocks"),
        ),
    )


def _read_vocoder(hift: Section) -> VocoderConfig:
    return VocoderConfig(
        sample_rate=hift.integer("sampling_rate"),
        mel_bins=hift.integer("in_channels"),
        width=hift.integer("base_channels"),
        pitch_width=hift.section("f0_predictor").integer("cond_channels"),
        harmonics=hift.integer("nb_harmonics") + 1,
        sine_amplitude=hift.number("nsf_alpha"),
        voiced_noise=hift.number("nsf_sigma"),
        voiced_threshold=hift.number("nsf_voiced_threshold"),
        rates=hift.sizes("upsample_rates"),
        rate_kernels=hift.sizes("upsample_kernel_sizes"),
        fft_size=hift.section("istft_params").integer("n_fft"),
        fft_hop=hift.section("istft_params").integer("hop_len"),
        block_kernels=hift.sizes("resblock_kernel_sizes"),
        block_dilations=hift.sizes("resblock_dilation_sizes"),
        source_kernels=hift.sizes("source_resblock_kernel_sizes"),
        source_dilations=hift.sizes("source_resblock_dilation_sizes"),
        slope=hift.number("lrelu_slope"),
        limit=hift.number("audio_limit"),
    )

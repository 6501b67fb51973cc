"""CosyVoice3 as a `Family`."""

from functools import partial
from typing import ClassVar

from cosyvoice.checkpoint.derived import file_identity
from cosyvoice.checkpoint.folder import MODELS_FOLDER, Manifest, ModelFolder
from cosyvoice.checkpoint.weights import WeightFile, Weights
from cosyvoice.models.base import FRAMES_PER_TOKEN, LmSpec, PromptFeatures
from cosyvoice.models.common.estimator_graph import EstimatorGraph
from cosyvoice.models.common.hift import VocoderConfig
from cosyvoice.models.common.solver import MAX_FRAMES, Flow, FlowConfig
from cosyvoice.models.common.token2wav import FlowAndVocoder, chunk_geometry
from cosyvoice.models.cosyvoice3.flow import Dit, DitConfig, LookaheadEncoder, time_modulations
from cosyvoice.models.cosyvoice3.hift import PITCH_LOOKAHEAD
from cosyvoice.models.cosyvoice3.lm import TAGS, CosyVoice3Lm
from cosyvoice.models.cosyvoice3.vocoder import CausalBodyGraph, CausalVocoder

_HUB_ID = "FunAudioLLM/Fun-CosyVoice3-0.5B-2512"


class CosyVoice3Family:
    manifest: ClassVar[Manifest] = Manifest(
        name="CosyVoice3",
        yamls=("cosyvoice3.yaml",),
        speech_tokenizer="speech_tokenizer_v3.onnx",
        hub_ids={"huggingface": _HUB_ID, "modelscope": _HUB_ID},
        default_folder=MODELS_FOLDER / "Fun-CosyVoice3-0.5B",
    )
    flow_class: ClassVar[str] = "CausalMaskedDiffWithDiT"
    tags: ClassVar[tuple[str, ...]] = TAGS
    compact_on_gpu: ClassVar[bool] = False  # each second of history would add a quarter to a chunk's work

    def __init__(self, folder: ModelFolder) -> None:
        self.folder = folder
        yaml = folder.yaml
        flow, hift = yaml.section("flow"), yaml.section("hift")
        estimator = flow.section("decoder").section("estimator")
        self._flow = FlowConfig.read(flow, estimator.integer("static_chunk_size", 50) // FRAMES_PER_TOKEN)
        self._encoder_channels = flow.section("pre_lookahead_layer").integer("channels")
        self._dit = DitConfig.read(estimator, self._flow.mel_bins)
        self._vocoder, self._vocoder_lookahead = VocoderConfig.read(hift), hift.integer("conv_pre_look_right", 4)
        mel = self._vocoder.mel_config(yaml.section("feat_extractor", optional=True), self._vocoder.sample_rate / 2)
        self.lm: LmSpec = CosyVoice3Lm.read(yaml, folder.backbone)
        self.prompt_features = PromptFeatures(mel, self._flow.speaker_size, self._flow.speech_vocab)
        self.geometry = chunk_geometry(self._flow, self._vocoder)

    def token2wav(self, solver_steps: int, compact_cache: bool) -> FlowAndVocoder:
        def build_flow(weights: Weights) -> Flow:
            inner, encoder = (
                weights / "decoder.estimator",
                LookaheadEncoder(weights, self._flow, self._encoder_channels),
            )
            table = partial(time_modulations, inner, self._dit)
            return Flow(weights, self._flow, encoder, Dit(inner, self._dit, compact_cache), table, solver_steps)

        def build_vocoder(weights: Weights) -> CausalVocoder:
            return CausalVocoder(weights, self._vocoder, self._vocoder_lookahead, self._skipped_noise())

        folder = self.folder
        flow, vocoder = WeightFile(folder.flow).build(build_flow), WeightFile(folder.vocoder).build(build_vocoder)
        step = EstimatorGraph(flow, (file_identity(folder.flow), self._dit, compact_cache))
        body = CausalBodyGraph(vocoder, (file_identity(folder.vocoder), self._vocoder, self._vocoder_lookahead))
        return FlowAndVocoder(flow, step, vocoder, body)

    def _skipped_noise(self) -> int:
        """FunAudioLLM/CosyVoice draws the source's noise from the generator that it has just seeded for the flow.

        Before it come the flow's noise, the initial values of the layers built in between, and the starting phases.
        """
        flow, width = self._flow, self._vocoder.pitch_width
        layers = (flow.speech_vocab + flow.speaker_size + 1) * flow.mel_bins
        pitch = width * ((PITCH_LOOKAHEAD + 1) * flow.mel_bins + 1) + 4 * width * (3 * width + 1) + width + 1
        return MAX_FRAMES * flow.mel_bins + layers + pitch + self._vocoder.harmonics

"""CosyVoice3 as a `Family`."""

from collections.abc import Sequence
from functools import partial
from typing import ClassVar

from torch import Tensor

from cosyvoice.checkpoint.folder import MODELS_FOLDER, Manifest, ModelFolder
from cosyvoice.checkpoint.weights import WeightFile, Weights
from cosyvoice.models.base import FRAMES_PER_TOKEN, LmSpec, PromptFeatures, Token2Wav
from cosyvoice.models.cosyvoice3.flow import Dit, DitConfig, LookaheadEncoder, time_modulations
from cosyvoice.models.cosyvoice3.source import build_vocoder
from cosyvoice.models.flow import Flow, FlowConfig
from cosyvoice.models.hift import VocoderConfig
from cosyvoice.models.qwen2 import END_OF_PROMPT, Qwen2LmSpec
from cosyvoice.text.markup import CONTROL_TAGS

_HUB_ID = "FunAudioLLM/Fun-CosyVoice3-0.5B-2512"
_VOWELS = "AA AE AH AO AW AY EH ER EY IH IY OW OY UH UW"
_CONSONANTS = "B CH D DH F G HH JH K L M N NG P R S SH T TH V W Y Z ZH"
_PHONES = sorted([*(vowel + stress for vowel in _VOWELS.split() for stress in ("", *"012")), *_CONSONANTS.split()])
_PINYIN = """
a ai an ang ao b c ch d e ei en eng f g h i ian in ing iu ià iàn iàng iào iá ián iáng iáo iè ié iòng ióng iù iú
iā iān iāng iāo iē iě iōng iū iǎ iǎn iǎng iǎo iǒng iǔ j k l m n o ong ou p q r s sh t u uang ue un uo uà uài uàn
uàng uá uái uán uáng uè ué uì uí uò uó uā uāi uān uāng uē uě uī uō uǎ uǎi uǎn uǎng uǐ uǒ vè w x y z zh à ài àn
àng ào á ái án áng áo è èi èn èng èr é éi én éng ér ì ìn ìng í ín íng ò òng òu ó óng óu ù ùn ú ún ā āi ān āng āo
ē ēi ēn ēng ě ěi ěn ěng ěr ī īn īng ō ōng ōu ū ūn ǎ ǎi ǎn ǎng ǎo ǐ ǐn ǐng ǒ ǒng ǒu ǔ ǔn ǘ ǚ ǜ
"""
# In the order of their text ids. A phone or a pinyin part stands in place of what it pronounces.
TAGS = (*CONTROL_TAGS, "<|endofsystem|>", *(f"[{name}]" for name in [*_PHONES, *_PINYIN.split()]))

SILENT_TOKENS = frozenset([1, 2, 28, 29, 55, 248, 494, 2241, 2242, 2322, 2323])  # silence or breath
_LONGEST_SILENCE = 5
_ROLE = "You are a helpful assistant."


class CosyVoice3Lm(Qwen2LmSpec):
    """Its id space: speech ids, START, END, TASK, FILL and unused ids; then text ids."""

    interleaves_preamble = True
    default_preamble = _ROLE + END_OF_PROMPT

    @property
    def outputs(self) -> int:
        return self.speech_vocab + 200

    @property
    def start(self) -> int:
        return self.speech_vocab

    @property
    def task(self) -> int:
        return self.speech_vocab + 2

    @property
    def vocab_size(self) -> int:
        return self.outputs + self.backbone.text_vocab

    def head(self, weights: Weights) -> tuple[Tensor, Tensor | None]:
        return weights.take("llm_decoder.weight", self.outputs, self.backbone.width), None

    def instruction_preamble(self, instruction: str) -> str:
        if END_OF_PROMPT in instruction or not instruction.strip():
            return self.split_preamble(instruction)[0]
        # Without that first sentence, the model is apt to speak the instruction aloud.
        return ("" if instruction.startswith(_ROLE) else f"{_ROLE} ") + instruction + END_OF_PROMPT

    def split_preamble(self, text: str) -> tuple[str, str]:
        head, marker, rest = text.partition(END_OF_PROMPT)
        return (head + marker, rest) if marker else ("", text)

    def is_spoken(self, drawn: Sequence[int]) -> bool:
        return len(drawn) <= _LONGEST_SILENCE or not SILENT_TOKENS.issuperset(drawn[-_LONGEST_SILENCE - 1 :])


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
    compact_is_cheap: ClassVar[bool] = False  # each second of history would add a quarter to a chunk's work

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
        self.geometry = self._vocoder.geometry(self._flow)

    def token2wav(self, solver_steps: int, compact_cache: bool, *, borrowed: bool = False) -> Token2Wav:
        def build_flow(weights: Weights) -> Flow:
            inner, encoder = (
                weights / "decoder.estimator",
                LookaheadEncoder(weights, self._flow, self._encoder_channels),
            )
            table = partial(time_modulations, inner, self._dit)
            return Flow(weights, self._flow, encoder, Dit(inner, self._dit, compact_cache), table, solver_steps)

        vocoder = partial(build_vocoder, config=self._vocoder, lookahead=self._vocoder_lookahead, flow=self._flow)
        flow = WeightFile(self.folder.flow).build(build_flow, borrowed=borrowed)
        return Token2Wav(flow, WeightFile(self.folder.vocoder).build(vocoder))

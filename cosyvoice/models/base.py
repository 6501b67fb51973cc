"""The seam: all that the rest of the package knows of a model family."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, Literal, NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from cosyvoice.checkpoint.folder import Manifest, ModelFolder
from cosyvoice.checkpoint.weights import Weights
from cosyvoice.models.layers import cast_matmuls

if TYPE_CHECKING:
    from cosyvoice.models.flow import Flow
    from cosyvoice.models.hift import Vocoder, VocoderState

FRAMES_PER_TOKEN = 2  # of mel, for each speech token
CONTEXT_LENGTH = 8192  # of the LM: it holds the longest segment that the flow can speak, with its text
Samples = NDArray[np.float32]
Mel = NDArray[np.float32]  # [frames, mel bins]
Stage = Literal["lm", "flow", "vocoder", "listener"]

# The LM


@dataclass(frozen=True)
class Qwen2Config:
    width: int
    layers: int
    heads: int
    kv_heads: int
    mlp_width: int
    rope_theta: float
    norm_eps: float
    text_vocab: int

    @property
    def head_size(self) -> int:
        return self.width // self.heads


@dataclass(frozen=True)
class SamplingConfig:
    top_p: float
    top_k: int
    window: int
    repeat_share: float


@dataclass(frozen=True)
class LmPrompt:
    """What the LM reads besides the text."""

    preamble: Sequence[int] = ()  # text ids of an instruction, or of what the model wants in its place
    transcript: Sequence[int] = ()  # text ids of what `speech` says
    speech: Sequence[int] = ()


class LmSpec(Protocol):
    """vLLM's processes rebuild this from the folder. All inputs share one id space, which starts with the outputs."""

    @property
    def backbone(self) -> Qwen2Config: ...

    @property
    def sampling(self) -> SamplingConfig: ...

    @property
    def speech_vocab(self) -> int:
        """Ids below this are speech. Any other output ends it."""

    @property
    def outputs(self) -> int: ...

    @property
    def vocab_size(self) -> int:
        """The size of the id space."""

    @property
    def interleaves_preamble(self) -> bool:
        """Whether the interleaved layout has a place for one."""

    def embedding_tables(self, weights: Weights) -> list[Tensor]:
        """As they are stored, in the order of the id space."""

    def head(self, weights: Weights) -> tuple[Tensor, Tensor | None]:
        """The weight [outputs, width], and the bias."""

    def instruction_preamble(self, instruction: str) -> str:
        """Empty if the instruction asks for nothing."""

    def split_preamble(self, text: str) -> tuple[str, str]:
        """The preamble that a caller wrote at the head of a text or transcript, if any, and the rest."""

    @property
    def default_preamble(self) -> str: ...

    def whole_layout(self, prompt: LmPrompt, text: Sequence[int]) -> list[int]: ...

    def interleaved_layout(self, prompt: LmPrompt, text: Sequence[int], drawn: Sequence[int]) -> tuple[list[int], int]:
        """Groups of text and speech up to the first speech slot that is empty, and how many are empty in that group.

        If none are, the ids go on as they must when the text is complete.
        """

    def is_spoken(self, drawn: Sequence[int]) -> bool:
        """Whether the last of a segment's tokens so far goes to the flow. The LM reads it back either way."""


# Speech tokens to audio


@dataclass(frozen=True)
class ChunkGeometry:
    """In speech tokens, counted from the start of the voice's prompt."""

    chunk: int  # one page of the cache
    lookahead: int  # a chunk can be computed once so many tokens past its end are known
    longest: int
    sample_rate: int
    token_samples: int

    @property
    def chunk_seconds(self) -> float:
        return self.chunk * self.token_samples / self.sample_rate


@dataclass(frozen=True)
class ChunkTask:
    """Compute from the end of the `cached` pages up to `stop`, and give the audio from `start` on."""

    tokens: Sequence[int]  # the prompt's, then the new ones; any past `stop` are look-ahead
    prompt_mel: Tensor  # [frames, mel bins]
    speaker: Tensor
    start: int
    stop: int
    block_table: tuple[int, ...] = ()  # the pages that are filled, then those that this step is to fill
    cached: int = 0
    state: "VocoderState | None" = None  # the flow alone needs none
    first: bool = False  # its audio is wanted as soon as can be
    last: bool = False


class ChunkResult(NamedTuple):
    pieces: list[Samples]  # parts of their batches' memory, which is kept as long as they are
    state: "VocoderState"


class Token2Wav(nn.Module):
    """The flow and the vocoder. It holds weights only, and so serves any number of workers."""

    def __init__(self, flow: "Flow", vocoder: "Vocoder") -> None:
        super().__init__()
        self.flow, self.vocoder = flow, vocoder

    @property
    def page_bytes(self) -> int:
        return sum(spec.page_bytes for spec in self.flow.cache_specs().values())

    def cast(self, dtype: torch.dtype) -> None:
        """Put the matmuls that tolerate it into `dtype`. Pitch and source are cheap, and too sensitive."""
        for network in (self.flow.encoder, self.flow.estimator, self.vocoder.body):
            cast_matmuls(network, dtype)


# The family


@dataclass(frozen=True)
class MelConfig:
    sample_rate: int
    fft_size: int
    hop: int
    bins: int
    low_hz: float
    high_hz: float


@dataclass(frozen=True)
class PromptFeatures:
    """What a voice must be like."""

    mel: MelConfig
    speaker_size: int
    speech_vocab: int


class Family(Protocol):
    """One generation of the model, opened on a folder. That reads its configuration, but no weights."""

    manifest: ClassVar[Manifest]
    flow_class: ClassVar[str]  # in the yaml, which tells the generation
    tags: ClassVar[tuple[str, ...]]  # in the order of their text ids
    compact_is_cheap: ClassVar[bool]  # whether the compact cache costs little where arithmetic is plentiful

    folder: ModelFolder
    lm: LmSpec
    geometry: ChunkGeometry
    prompt_features: PromptFeatures

    def __init__(self, folder: ModelFolder) -> None: ...

    def token2wav(self, solver_steps: int, compact_cache: bool, *, borrowed: bool = False) -> Token2Wav:
        """Read the weights, in float32. If `borrowed`, the flow's point into its file until the caller copies them."""

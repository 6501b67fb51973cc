"""The seam: all that the engine, the LM engines and the back ends know of a model family."""

from collections.abc import Callable, Generator, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import ClassVar, Literal, NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from cosyvoice.checkpoint.folder import Manifest, ModelFolder
from cosyvoice.checkpoint.weights import Weights
from cosyvoice.errors import EngineError
from cosyvoice.models.common.onnx_writer import Program, Session
from cosyvoice.models.common.ops import Ops
from cosyvoice.models.common.paged_cache import PagedCache

FRAMES_PER_TOKEN = 2  # of mel, for each speech token
Samples = NDArray[np.float32]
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


# Graphs

Sizes = tuple[int, ...]  # the sizes that change from call to call
MIN_SIZE = 2  # of frames in a call, since tracers take a size of 1 for a constant


class Port(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype = torch.float32


class Profile(NamedTuple):
    typical: Sizes
    largest: Sizes


@dataclass(frozen=True)
class Call:
    """Fill the input tensors, `run`, and read the outputs before the executor's next call."""

    tensors: dict[str, Tensor]
    run: Callable[[], object]


class Executor(Protocol):
    """What a back end makes of one graph, for one worker."""

    def bind(self, sizes: Sizes) -> Call | None:
        """None if the sizes are out of its range."""


Function = Callable[[Sequence[Tensor]], tuple[Tensor, ...]]


class Replay(Protocol):
    def __call__(self, key: Hashable, function: Function, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
        """Capture `function` once for each key and shapes, and from then on replay that on new inputs."""


@dataclass(frozen=True)
class Runtime:
    """What a back end gives one worker."""

    device: torch.device
    executors: Mapping[str, Executor] = field(default_factory=dict)  # by graph; one that has none runs on PyTorch
    ops: Ops = field(default_factory=Ops)
    max_chunks: int = 0  # If not 0, batches are padded to a few shapes, of up to so many chunks in all.
    replay: Replay | None = None
    sessions: Mapping[str, Session] = field(default_factory=dict)  # by graph, in place of an executor

    def run(self, key: Hashable | None, function: Function, *inputs: Tensor) -> tuple[Tensor, ...]:
        """Call `function` on the device. Unless `key` is None, it may do nothing that a replay would miss."""
        if self.replay is None or key is None:
            return function([tensor.to(self.device) for tensor in inputs])
        return self.replay(key, function, inputs)


class Probe(NamedTuple):
    """What a back end is judged by, by name and on the CPU."""

    results: dict[str, Tensor]  # [copies, ...], where every copy should be the same
    # What changes in a result when one thing does. Losing it whole can leave the result itself within any tolerance.
    effects: dict[str, Tensor]


class Graph(Protocol):
    """A heavy part as a function of plain tensors, which is how ONNX, TensorRT and CUDA graphs take it."""

    name: str
    network: nn.Module
    key: tuple[object, ...]  # differs whenever the function does, its precision aside
    outputs: tuple[str, ...]
    smallest: Sizes
    is_worth_compiling: bool

    @property
    def profile_chunks(self) -> int:
        """The most chunks in a batch that its profiles are made for."""

    def profiles(self) -> list[Profile]:
        """Where a back end needs bounds. A call that fits none of them runs on PyTorch."""

    def ports(self, sizes: Sizes) -> dict[str, Port]:
        """The inputs in their order, then the outputs."""

    def function(self, *, portable: bool) -> nn.Module:
        """`portable` asks for only such operations as other runtimes have."""

    def cast(self, dtype: torch.dtype) -> None:
        """Put the parts that tolerate it into `dtype`, in place."""

    def int8_parts(self) -> list[nn.Module]: ...

    def bfloat16_parts(self) -> list[nn.Module]:
        """What tolerates bfloat16, and has no int8 form."""

    def program(self, int8: bool) -> Program | None:
        """The graph for a CPU and any sizes, if it has that form. With `int8`, it caches in 16 bits until a `cast`."""

    def probe(self, runtime: Runtime) -> Probe:
        """Run short fixed jobs, in the smallest and the largest batch, as a request would."""


# Speech tokens to audio


@dataclass(frozen=True)
class ChunkGeometry:
    """In speech tokens, counted from the start of the voice's prompt."""

    chunk: int  # one page of the cache
    lookahead: int  # a chunk can be computed once so many tokens past its end are known
    longest: int
    sample_rate: int
    token_samples: int


class StreamState:
    """What a segment carries from step to step besides its cache. It is small, never dropped and never changed."""


@dataclass(frozen=True)
class ChunkTask:
    """Compute from the end of the `cached` pages up to `stop`, and give the audio from `start` on."""

    tokens: Sequence[int]  # the prompt's, then the new ones; any past `stop` are look-ahead
    prompt_mel: Tensor  # [frames, mel bins]
    speaker: Tensor
    state: StreamState
    start: int
    stop: int
    block_table: tuple[int, ...] = ()  # the pages that are filled, then those that this step is to fill
    cached: int = 0
    first: bool = False  # its audio is wanted as soon as can be
    last: bool = False


class ChunkResult(NamedTuple):
    samples: Samples
    state: StreamState


class Token2Wav(Protocol):
    """The flow and the vocoder. It holds weights only, and so serves any number of workers."""

    network: nn.Module
    graphs: Sequence[Graph]

    @property
    def page_bytes(self) -> int: ...

    def new_cache(self, pages: int) -> PagedCache: ...

    def blank_state(self, seed: int, speed: float) -> StreamState: ...

    def first_chunk_tokens(self, seconds: float, speed: float) -> int:
        """How many new tokens a `first` task needs to give that much audio."""

    def warm_up(self, runtime: Runtime, cache: PagedCache) -> None:
        """Run the usual shapes once, so that no request waits for their kernels or their capture."""

    def step(
        self, runtime: Runtime, tasks: Sequence[ChunkTask], *, cache: PagedCache, chunked: bool
    ) -> Generator[Stage | None, None, list[ChunkResult | EngineError]]:
        """Run a batch. It pauses so that others can cut in, naming the stage where a new one begins.

        Only the pages to be filled are written, so a step that failed can be run again.
        """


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
    compact_on_gpu: ClassVar[bool]  # whether a GPU gains by the compact cache

    folder: ModelFolder
    lm: LmSpec
    geometry: ChunkGeometry
    prompt_features: PromptFeatures

    def __init__(self, folder: ModelFolder) -> None: ...

    def token2wav(self, solver_steps: int, compact_cache: bool) -> Token2Wav:
        """Read the weights, in float32 on the CPU."""

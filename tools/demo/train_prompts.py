"""The prompt models: a speech tokenizer that labels each 40 ms, and a speaker encoder that tells the voices apart."""

from pathlib import Path
from random import Random

import numpy as np
import onnx
import torch
from onnx import TensorProto
from onnx.helper import make_node, make_tensor_value_info
from torch import Tensor
from torch.nn import functional as F

from cosyvoice.audio.resample import resample
from cosyvoice.voices.prompt_encoder import ENCODER_RATE, speaker_fbank, tokenizer_mel
from tools.demo.blueprint import read_blueprint
from tools.demo.corpus import RATE, load_takes
from tools.demo.speech_tokens import CLOSE_TOKENS, SpeechTokens
from tools.demo.train_flow import speaker_vectors
from tools.demo.training import Losses, Parameters, train
from tools.seeded.make_checkpoint import save_graph

STEPS = 700
_WIDTH, _TOKEN_SAMPLES = 96, 640
# name: (inputs, kernel, stride, dilation). Those of stride 1 are residual.
_CONVS = {"halve": (128, 4, 2, 1), "quarter": (_WIDTH, 4, 2, 1)} | {f"mix{d}": (_WIDTH, 5, 1, d) for d in (1, 2, 3)}
_MEL_GAIN, _FBANK_GAIN = 3.0, 0.3  # to about unit variance


def _padding(kernel: int, stride: int, dilation: int) -> int:
    return (kernel - stride) * dilation // 2


def _token_logits(parameters: Parameters, mel: Tensor, vocabulary: int) -> Tensor:
    x = mel * _MEL_GAIN
    for name, (inputs, kernel, stride, dilation) in _CONVS.items():
        weight, bias = (
            parameters.leaf(f"{name}.weight", _WIDTH, inputs, kernel),
            parameters.leaf(f"{name}.bias", _WIDTH),
        )
        y = F.conv1d(x, weight, bias, stride, _padding(kernel, stride, dilation), dilation).relu()
        x = x + y if stride == 1 else y
    return x.mT @ parameters.leaf("tokens.weight", vocabulary, _WIDTH).T


def _voice_logits(parameters: Parameters, fbank: Tensor, voices: int) -> Tensor:
    frames = (fbank * _FBANK_GAIN @ parameters.leaf("frames.weight", _WIDTH, fbank.shape[-1]).T).relu()
    return frames.mean(dim=-2) @ parameters.leaf("voices.weight", voices, _WIDTH).T


def train_prompts(work: Path, steps: int, seconds: float) -> bool:
    takes, table, parameters = load_takes(work), SpeechTokens(work), Parameters(work / "prompts.pt")
    narrow = [torch.from_numpy(resample(take.samples.numpy(), RATE, ENCODER_RATE)) for take in takes]

    def losses_at(step: int) -> Losses:
        random, count = Random(step), 40
        mels, labels, fbanks = [], [], []
        voices = torch.arange(16) % len(takes)
        for voice in voices.tolist():
            span = round(count * random.uniform(0.75, 1.3))  # stretched to `count`: users speak at their own pace
            first = random.randrange(len(takes[voice].tokens) - span)
            clip = narrow[voice][first * _TOKEN_SAMPLES : (first + span) * _TOKEN_SAMPLES]
            clip = (clip + 10 ** random.uniform(-5, -2.3) * torch.randn_like(clip)) * 10 ** random.uniform(-0.6, 0.5)
            mels.append(F.interpolate(tokenizer_mel(clip)[None], 4 * count, mode="linear")[0])
            labels.append(takes[voice].tokens[first + ((torch.arange(count) + 0.5) * span / count).long()])
            fbank = speaker_fbank(clip[: ENCODER_RATE // 2])
            fbanks.append(fbank - fbank.mean(dim=0))
        with torch.autocast("cpu"):
            logits = _token_logits(parameters, torch.stack(mels), table.size)
        return {
            "tokens": F.cross_entropy(logits.flatten(0, 1).float(), torch.cat(labels)),
            "voices": F.cross_entropy(_voice_logits(parameters, torch.stack(fbanks), len(takes)), voices),
        }

    return train(parameters, losses_at, steps=steps, rate=4e-3, seconds=seconds)


def write_prompt_models(work: Path, folder: Path) -> None:
    trained = {name: leaf.detach().numpy() for name, leaf in Parameters(work / "prompts.pt").leaves.items()}
    _write_speech_tokenizer(folder / "speech_tokenizer_v2.onnx", trained, SpeechTokens(work))
    _write_speaker_encoder(folder / "campplus.onnx", trained, read_blueprint(work).flow.speaker_size)


def _write_speech_tokenizer(path: Path, trained: dict[str, np.ndarray], table: SpeechTokens) -> None:
    nodes, x = [make_node("Mul", ["feats", "gain"], ["scaled"])], "scaled"
    for name, (_, kernel, stride, dilation) in _CONVS.items():
        geometry = {"strides": [stride], "dilations": [dilation], "pads": [_padding(kernel, stride, dilation)] * 2}
        nodes += [
            make_node("Conv", [x, f"{name}.weight", f"{name}.bias"], [f"{name}.conv"], **geometry),
            make_node("Relu", [f"{name}.conv"], [f"{name}.relu"]),
        ]
        if stride == 1:
            nodes.append(make_node("Add", [x, f"{name}.relu"], [f"{name}.sum"]))
        x = nodes[-1].output[0]
    nodes += [
        make_node("MatMul", ["tokens.weight", x], ["logits"]),
        make_node("ArgMax", ["logits"], ["labels"], axis=1, keepdims=0),
        make_node("Slice", ["labels", "start", "stop", "axis"], ["body"]),
        make_node("Concat", ["body", "closing"], ["indices"], axis=1),
    ]
    constants = {name: value for name, value in trained.items() if name.split(".")[0] in [*_CONVS, "tokens"]}
    constants |= {"start": [0], "stop": [-CLOSE_TOKENS], "axis": [1], "closing": [table.closing]}
    inputs = [
        make_tensor_value_info("feats", TensorProto.FLOAT, [1, 128, "T"]),
        make_tensor_value_info("feats_length", TensorProto.INT32, [1]),
    ]
    output = make_tensor_value_info("indices", TensorProto.INT64, [1, "N"])
    save_graph(path, nodes, inputs, output, constants | {"gain": np.float32(_MEL_GAIN)})
    onnx.checker.check_model(path)


def _write_speaker_encoder(path: Path, trained: dict[str, np.ndarray], size: int) -> None:
    """Any recording gets the vector of the nearer voice: the flow has seen no others."""
    nodes = [
        make_node("MatMul", ["input", "frames"], ["projected"]),
        make_node("Relu", ["projected"], ["rectified"]),
        make_node("ReduceMean", ["rectified"], ["pooled"], axes=[1], keepdims=0),
        make_node("MatMul", ["pooled", "voices"], ["logits"]),
        make_node("ArgMax", ["logits"], ["voice"], axis=1, keepdims=0),
        make_node("Gather", ["vectors", "voice"], ["output"]),
    ]
    constants = {
        "frames": trained["frames.weight"].T * _FBANK_GAIN,
        "voices": trained["voices.weight"].T,
        "vectors": speaker_vectors(size).numpy(),
    }
    inputs = [make_tensor_value_info("input", TensorProto.FLOAT, ["B", "T", 80])]
    save_graph(path, nodes, inputs, make_tensor_value_info("output", TensorProto.FLOAT, ["B", size]), constants)
    onnx.checker.check_model(path)

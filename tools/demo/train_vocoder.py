"""The vocoder: supervised pitch, and spectral losses on audio made from the true pitch.

On magnitudes alone, so small a network learns to ignore its source and drones. So it must also match a waveform: its
own source, filtered to the recording's envelope.
"""

import math
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional as F

from cosyvoice.checkpoint.weights import Weights
from cosyvoice.models.cosyvoice2.source import build_vocoder
from cosyvoice.models.hift import Vocoder, VocoderConfig
from cosyvoice.models.ops import Ops
from cosyvoice.voices.prompt_encoder import flow_mel
from tools.demo.blueprint import read_blueprint
from tools.demo.corpus import FRAME, Take, load_takes
from tools.demo.training import Losses, Parameters, train

STEPS = 1300
_MEL_MEAN, _MEL_DEVIATION = -4.4, 2.1
# Channels that start out carrying the source: imaginary parts up to 6.4 kHz, and real parts too up to 2.4 kHz.
_IMAGINARY, _REAL = 64, 24
_OFFSET = 2.0  # keeps the last leaky ReLU in its linear half
_PITCH_UNIT = 100  # Hz


class VocoderParameters(Parameters):
    """Starts as a source-filter model: exp(mel's part + a * source) is close to envelope * (1 + a * source).

    The constant term is a pulse at the edge of each frame, which the synthesis window removes.
    """

    def __init__(self, work: Path) -> None:
        super().__init__(work / "vocoder.pt")
        mel = (torch.tensor(_MEL_MEAN), torch.tensor(_MEL_DEVIATION))
        self.inputs = {
            "conv_pre": mel,
            "f0_predictor.condnet.0": mel,
            "conv_post": (torch.tensor(_OFFSET), torch.tensor(2.0)),
        }

    def initial(self, name: str, shape: tuple[int, ...]) -> Tensor:
        tensor, imaginary, real = super().initial(name, shape), torch.arange(_IMAGINARY), torch.arange(_REAL)
        match name:
            case "source_downs.0.weight":
                tensor.zero_()[imaginary, shape[1] // 2 + 1 + imaginary] = 1
                tensor[_IMAGINARY + real, 1 + real] = 1
            case "ups.0.weight":
                tensor[:, : _IMAGINARY + _REAL] = 0
                tensor *= math.sqrt(shape[1] / shape[0])
            case "ups.0.bias":
                tensor += _OFFSET
            case "conv_post.weight":
                bins, centre = torch.arange(shape[0] // 2 - 1), shape[2] // 2
                gains = torch.where(bins < _REAL, 1.0, 2.0)
                tensor.zero_()[shape[0] // 2 + 1 + bins, bins % _IMAGINARY, centre] = gains
                tensor[1 + real, _IMAGINARY + real, centre] = 1
            case "conv_post.bias":
                tensor[: shape[0] // 2] = 0.5 - 3 * torch.linspace(0, 1, shape[0] // 2)
            case "f0_predictor.classifier.bias":
                tensor += 1
        return tensor * 0.1 if ".convs2." in name else tensor

    def __call__(self, name: str, shape: tuple[int, ...]) -> Tensor:
        if name.startswith("m_source"):  # not trained: harmonics of equal strength, in a pulse of low crest
            harmonics = torch.arange(shape[-1])
            signs = torch.cos(math.pi * harmonics**2 / (2 * shape[-1])).sign()
            return 0.15 * signs[None] if name.endswith("weight") else torch.zeros(shape)
        if name == "ups.0.weight":  # one matrix, faded in and out: a free kernel hums at the frame rate
            fade = torch.sin(math.pi * (torch.arange(shape[2]) + 0.5) / shape[2]).square()
            return self.leaf(name, *shape[:2])[:, :, None] * fade
        tensor = super().__call__(name, shape)
        return tensor * _PITCH_UNIT if name.startswith("f0_predictor.classifier") else tensor


def _crops(takes: list[Take], count: int, frames: int) -> tuple[Tensor, Tensor, Tensor]:
    """Mel, pitch and samples."""
    rows = []
    for take in takes * (count // len(takes)):
        first = int(torch.randint(len(take.f0) - frames, ()))
        span = slice(first, first + frames)
        rows.append((take.mel[span], take.f0[span], take.samples[span.start * FRAME : span.stop * FRAME]))
    mel, f0, samples = map(torch.stack, zip(*rows, strict=True))
    return mel, f0, samples


def _roughen(mel: Tensor) -> Tensor:
    """Mel as a small flow makes it: harmonics blurred, and some noise left."""
    blurred = F.avg_pool1d(mel, 3, 1, 1, count_include_pad=False)
    blur, noise = torch.rand(2, len(mel), 1, 1)
    return mel.lerp(blurred, blur**2) + 0.4 * noise * torch.randn_like(mel)


def _magnitudes(samples: Tensor, size: int) -> Tensor:
    spectrum = torch.stft(samples, size, size // 4, window=torch.hann_window(size), center=False, return_complex=True)
    return (torch.view_as_real(spectrum).square().sum(-1) / size + 1e-8) ** 0.15


def _waveform_error(made: Tensor, real: Tensor, source: Tensor, config: VocoderConfig) -> Tensor:
    """How far `made` is from the source filtered to the envelope of `real`, relative to that envelope."""
    window = torch.hann_window(config.fft_size)
    made, real, source = (
        torch.stft(audio, config.fft_size, config.fft_hop, window=window, return_complex=True)[:, 1 : _IMAGINARY + 1]
        for audio in (made, real, source)
    )
    envelope, excitation = (F.avg_pool1d(each.abs().square(), 9, 1, 4).sqrt() + 3e-3 for each in (real, source))
    error = torch.view_as_real(made / envelope - source / excitation).abs().log1p().sum(-1)
    return error[:, :_REAL].mean() + 0.3 * error[:, _REAL:].mean()


def _pitch(vocoder: Vocoder, mel: Tensor) -> Tensor:
    padding = vocoder.pitch.before, vocoder.pitch.after
    return vocoder.pitch(F.pad(mel, (0, 0, *padding)), F.pad(torch.ones(mel.shape[:2]), padding), Ops())


def _from_true_pitch(vocoder: Vocoder, mel: Tensor, f0: Tensor) -> tuple[Tensor, Tensor]:
    """The source and the audio of each row as a whole utterance."""
    (rows, frames), size = f0.shape, vocoder.config.frame_samples
    flush, facts = math.ceil(vocoder.lag / size), torch.zeros(rows, 5, dtype=torch.long)
    facts[:, 0], facts[:, 2], facts[:, 4] = frames + flush, frames, torch.randint(1 << 20, [rows])
    f0, valid = (F.pad(part, (1, flush + 1)) for part in (f0, torch.ones_like(f0, dtype=torch.bool)))
    source = vocoder.source(f0, vocoder.harmonic_turns(vocoder.phases(f0[:, 1:], facts[:, 3])), valid, facts[:, 4])
    with torch.autocast("cpu"):
        output, _ = vocoder.body(
            F.pad(mel, (0, 0, 0, flush)), vocoder.analyse(source, facts), None, facts[:, :3], Ops()
        )
    return source[:, size:][:, : frames * size], vocoder.synthesise(output, facts)[:, vocoder.lag :][:, : frames * size]


def train_vocoder(work: Path, steps: int, seconds: float) -> bool:
    config, takes, parameters = read_blueprint(work), load_takes(work), VocoderParameters(work)

    def losses_at(step: int) -> Losses:
        vocoder = build_vocoder(Weights(parameters), config.vocoder)
        mel, f0, _ = _crops(takes, 16, 40)
        # Unvoiced frames need only fall under the threshold.
        pitch_error = (_pitch(vocoder, _roughen(mel)).clamp(min=3) - f0.clamp(min=3)).abs()

        mel, f0, real = _crops(takes, 8, 24)
        source, made = _from_true_pitch(vocoder, _roughen(mel), f0)
        return {
            "pitch": pitch_error.mean() / _PITCH_UNIT,
            "mel": F.l1_loss(flow_mel(made, config.mel), flow_mel(real, config.mel)),
            "spectrum": 5 * F.l1_loss(_magnitudes(made, 256), _magnitudes(real, 256)),
            "waveform": 1.5 * _waveform_error(made, real, source, config.vocoder),
        }

    return train(parameters, losses_at, steps=steps, rate=2e-3, seconds=seconds)

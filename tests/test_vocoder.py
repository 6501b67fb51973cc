from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.nn import functional as F
from torch.utils.flop_counter import FlopCounterMode

from cosyvoice.checkpoint.weights import WeightFile
from cosyvoice.models.base import Token2Wav
from cosyvoice.models.cosyvoice2.source import build_vocoder
from cosyvoice.models.hift import Stretch
from cosyvoice.runners.torch_runner import Runner
from tests.conftest import DATA
from tests.support.signals import snr
from tests.support.speech import pitch_of, source_of, vocoded


def load(family, max_chunks=0, **changes):
    config = replace(family.config.vocoder, **changes)
    vocoder = WeightFile(family.folder.vocoder).build(lambda weights: build_vocoder(weights, config))
    return Runner(Token2Wav(family.token2wav(1, False).flow, vocoder), max_chunks=max_chunks)


@pytest.fixture(scope="module")
def mel(stages):
    return torch.from_numpy(stages["mel_whole"]).T.contiguous()


def test_pitch_source_and_audio(family, stages, mel):
    runner = load(family)
    assert snr(pitch_of(runner.vocoder, mel), stages["f0"]) > 100
    source = source_of(runner.vocoder, torch.from_numpy(stages["f0"]))
    assert snr(source, stages["source"]) > 45  # the expected array summed its phase in float32
    assert snr(vocoded(runner, mel, 224), np.load(DATA / "audio-small.npz")["zero_shot"] / 32768) > 45


@pytest.mark.parametrize("sizes", [[26, 50, 50, 50, 48], [2, 3, 30, 1, 188, 0], [14, *[1] * 30, 180], [76, 1, 147]])
@pytest.mark.parametrize("max_chunks", [0, 8], ids=["exact", "padded"])
def test_a_stream_with_noise_and_unvoiced_frames_equals_one_piece(family, stages, mel, sizes, max_chunks):
    runner = load(family, max_chunks, voiced_noise=0.003, voiced_threshold=float(np.median(stages["f0"])))
    whole = vocoded(runner, mel, 224)
    assert snr(vocoded(runner, mel, sizes), whole) > 60
    assert snr(vocoded(runner, mel, 224, seed=2), whole) < 40


@pytest.mark.parametrize("frames", [1, 2, 5, 13, 22])
def test_a_short_utterance_keeps_its_length_and_owes_nothing_to_padding(family, mel, frames):
    exact, padded = (vocoded(load(family, max_chunks), mel[:frames], frames) for max_chunks in (0, 8))
    assert len(exact) == 480 * frames and snr(padded, exact) > 80


def test_only_a_first_chunk_is_convolved_twice(family, mel):
    runner = load(family)

    def work(sizes):
        with FlopCounterMode(display=False) as counter:
            vocoded(runner, mel[: sum(sizes)], sizes)
        return counter.get_flop_counts()["Global"][torch.ops.aten.convolution]

    assert runner.vocoder.body.state_size
    assert work([26, 50, 50, 50, 48]) == pytest.approx(work([224]) + work([26 - 12]), rel=0.01)


def test_a_padded_batch_equals_each_alone(family, mel):
    alone, batched = (load(family, max_chunks, voiced_noise=0.003) for max_chunks in (0, 8))
    vocoder, mel = alone.vocoder, mel.numpy()
    [(_, begun)] = alone.vocode([vocoder.plan(vocoder.blank_state(9), mel[:33])])
    pieces = [
        vocoder.plan(vocoder.blank_state(seed), part, first=seed % 2 == 0, last=seed % 2 == 1)
        for seed, part in enumerate([mel[:60], mel[60:100], mel[100:160], mel[:5]])
    ]
    pieces += [vocoder.plan(begun, mel[33:83]), vocoder.plan(begun, mel[:0], last=True)]
    for piece, (audio, _) in zip(pieces, batched.vocode(pieces), strict=True):
        torch.testing.assert_close(audio, alone.vocode([piece])[0][0], atol=1e-3, rtol=0)


@pytest.mark.parametrize(("hz", "deviation"), [(0.0, 0.1 / 3), (10.0, 0.1 / 3), (200.0, 0.003)])
def test_noise_is_that_of_nine_mixed_harmonics(family, hz, deviation):
    vocoder, f0 = load(family, voiced_noise=0.003).vocoder, torch.full((100,), hz)
    noisy = source_of(vocoder, f0, seed=3).atanh()
    vocoder.source.noise = torch.zeros(1)
    clean = source_of(vocoder, f0).atanh()
    simulated = deviation * torch.randn(48000, 9, generator=torch.Generator().manual_seed(0)) @ vocoder.source.mix
    assert (noisy - clean).std().item() == pytest.approx(simulated.std().item(), rel=0.02)
    assert (clean.std() > 0.01) == (hz > 10)


def test_phase_stays_exact_over_five_minutes(family):
    vocoder, f0 = load(family).vocoder, torch.full((1, 15000), 220.25)
    phases = vocoder.harmonic_turns(vocoder.phases(f0, torch.zeros(1, dtype=torch.long)))
    assert phases[0, -2, 8] == pytest.approx(9 * 220.25 * 14999 / 50 % 1, abs=1e-5)


@pytest.mark.parametrize("speed", [0.25, 0.8, 1.25, 1.7, 4.0])
def test_speed(mel, speed):
    frames = int(len(mel) / speed)
    whole, _ = Stretch(speed).advance(mel.numpy(), last=True)
    assert snr(whole, F.interpolate(mel.T[None], frames, mode="linear")[0].T) > 80

    stretch, pieces = Stretch(speed), []
    for index, piece in enumerate(mel.split([2, 24, 50, 1, 147, 0])):
        stretched, stretch = stretch.advance(piece.numpy(), last=index == 5)
        pieces.append(stretched)
    position = (np.arange(frames) + 0.5) * speed - 0.5
    expected = np.stack([np.interp(position, np.arange(len(mel)), column) for column in mel.T.numpy()], axis=1)
    assert snr(np.concatenate(pieces), expected) > 100

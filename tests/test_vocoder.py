from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.nn import functional as F
from torch.utils.flop_counter import FlopCounterMode

from cosyvoice.checkpoint.weights import WeightFile
from cosyvoice.models.common.hift import VocoderTask
from cosyvoice.models.common.speed import Stretch
from cosyvoice.models.cosyvoice2.hift import source_noise
from cosyvoice.models.cosyvoice2.vocoder import Vocoder
from tests.conftest import DATA
from tests.support.signals import snr
from tests.support.speech import CPU, PADDED

NO_PHASE = torch.zeros(1, dtype=torch.long)


def load(family, **changes):
    return WeightFile(family.folder.vocoder).build(
        lambda weights: Vocoder(weights, replace(family.config.vocoder, **changes))
    )


@pytest.fixture(scope="module")
def mel(stages):
    return torch.from_numpy(stages["mel_whole"]).T.contiguous()


def source_of(vocoder, f0, noise):
    return vocoder.source(f0, vocoder.harmonic_turns(vocoder.phases(f0, NO_PHASE)), noise)


def in_pieces(vocoder, mel, sizes, seed=1, runtime=CPU):
    state, audio, pieces = vocoder.blank_state(seed), [], mel.split(sizes)
    for index, piece in enumerate(pieces):
        [(samples, state)] = vocoder.vocode(runtime, [VocoderTask(piece, state, index == 0, index == len(pieces) - 1)])
        audio.append(samples)
    return torch.cat(audio)


def test_pitch_source_and_audio(family, stages, mel):
    vocoder = load(family)
    assert snr(vocoder.pitch(mel[None])[0], stages["f0"]) > 100
    source = source_of(vocoder, torch.from_numpy(stages["f0"])[None], torch.zeros(1, 224 * 480))
    assert snr(source[0], stages["source"]) > 45  # the expected array summed its phase in float32
    assert snr(in_pieces(vocoder, mel, 224), np.load(DATA / "audio-small.npz")["zero_shot"] / 32768) > 45


@pytest.mark.parametrize("sizes", [[26, 50, 50, 50, 48], [2, 3, 30, 1, 188, 0], [14, *[1] * 30, 180], [76, 1, 147]])
@pytest.mark.parametrize("runtime", [CPU, PADDED], ids=["running", "windows"])
def test_a_stream_with_noise_and_unvoiced_frames_equals_one_piece(family, stages, mel, sizes, runtime):
    vocoder = load(family, voiced_noise=0.003, voiced_threshold=float(np.median(stages["f0"])))
    whole = in_pieces(vocoder, mel, 224)
    assert snr(in_pieces(vocoder, mel, sizes, runtime=runtime), whole) > 60
    assert snr(in_pieces(vocoder, mel, 224, seed=2), whole) < 40


def test_on_a_cpu_only_a_first_chunk_is_convolved_twice(family, mel):
    vocoder = load(family)

    def work(mel, sizes):
        with FlopCounterMode(display=False) as counter:
            in_pieces(vocoder, mel, sizes)
        return counter.get_flop_counts()["Global"][torch.ops.aten.convolution]

    assert work(mel, [26, 50, 50, 50, 48]) == pytest.approx(work(mel, 224) + work(mel[:26], 26), rel=0.01)


def test_a_padded_batch_equals_each_alone(family, mel):
    vocoder = load(family, voiced_noise=0.003)
    pieces = [mel[:60], mel[60:100], mel[100:160], mel[:5]]
    tasks = [
        VocoderTask(piece, vocoder.blank_state(seed), seed % 2 == 0, seed % 2 == 1) for seed, piece in enumerate(pieces)
    ]
    for task, (audio, _) in zip(tasks, vocoder.vocode(PADDED, tasks), strict=True):
        torch.testing.assert_close(audio, vocoder.vocode(CPU, [task])[0][0], atol=1e-3, rtol=0)


@pytest.mark.parametrize(("hz", "deviation"), [(0.0, 0.1 / 3), (10.0, 0.1 / 3), (200.0, 0.003)])
def test_noise_is_that_of_nine_mixed_harmonics(family, hz, deviation):
    vocoder = load(family, voiced_noise=0.003)
    f0 = torch.full((1, 100), hz)
    noisy, clean = (
        source_of(vocoder, f0, noise[None]).atanh() for noise in (source_noise(3, 0, 48000), torch.zeros(48000))
    )
    simulated = deviation * torch.randn(48000, 9, generator=torch.Generator().manual_seed(0)) @ vocoder.source.mix
    assert (noisy - clean).std().item() == pytest.approx(simulated.std().item(), rel=0.02)
    assert (clean.std() > 0.01) == (hz > 10)


def test_noise_depends_on_position_not_on_cuts():
    assert torch.equal(source_noise(5, 4700, 6000), source_noise(5, 0, 20000)[4700:10700])


def test_phase_stays_exact_over_five_minutes(family):
    f0 = torch.full((1, 15000), 220.25)
    vocoder = load(family)
    phases = vocoder.harmonic_turns(vocoder.phases(f0, NO_PHASE))
    assert phases[0, -2, 8] == pytest.approx(9 * 220.25 * 14999 / 50 % 1, abs=1e-5)


@pytest.mark.parametrize("speed", [0.25, 0.8, 1.25, 1.7, 4.0])
def test_speed(mel, speed):
    frames = int(len(mel) / speed)
    whole, _ = Stretch(speed).advance(mel, last=True)
    assert snr(whole, F.interpolate(mel.T[None], frames, mode="linear")[0].T) > 80

    stretch, pieces = Stretch(speed), []
    for index, piece in enumerate(mel.split([2, 24, 50, 1, 147, 0])):
        stretched, stretch = stretch.advance(piece, last=index == 5)
        pieces.append(stretched)
    position = (np.arange(frames) + 0.5) * speed - 0.5
    expected = np.stack([np.interp(position, np.arange(len(mel)), column) for column in mel.T.numpy()], axis=1)
    assert snr(torch.cat(pieces), expected) > 100

"""CosyVoice3's mel to audio, piece by piece. Each piece computes its own frames alone, and nothing is faded."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from cosyvoice.checkpoint.weights import Weights
from cosyvoice.models.base import Port, Runtime, Sizes
from cosyvoice.models.common.attention import LayerCache
from cosyvoice.models.common.hift import (
    BodyGraph,
    Hift,
    VocoderConfig,
    VocoderResult,
    VocoderState,
    VocoderTask,
    stacked,
)
from cosyvoice.models.cosyvoice3.hift import PITCH_LOOKAHEAD, Body, Pitch, Source

_OVERLAP = 3  # columns of the inverse transform that reach into later samples


@dataclass(frozen=True)
class _Stream(VocoderState):
    """Its mel has so far been look-ahead only."""

    carried: Tensor  # on the device, end to end: see `CausalVocoder._carried_sizes`


class CausalVocoder(Hift):
    frame_step = 25

    def __init__(self, weights: Weights, config: VocoderConfig, lookahead: int, skipped_noise: int) -> None:
        super().__init__(config)
        self.lookahead, self.first_hold_back = lookahead, lookahead + 1  # for the few samples that overlap
        self.pitch = Pitch(weights / "f0_predictor", config)
        self.source = Source(weights / "m_source", config, skipped_noise)
        self.body = body = Body(weights, config, lookahead)
        # The pitch's and the body's convolutions, half a window of the source, and the body's last columns.
        self._carried_sizes = [
            2 * self.pitch.state_width,
            body.state_size,
            config.fft_size // 2,
            _OVERLAP * (config.fft_size + 2),
        ]
        self.nothing_carried: Tensor
        self.register_buffer("nothing_carried", torch.zeros(sum(self._carried_sizes)))

    def blank_state(self, seed: int) -> VocoderState:
        """The seed plays no part: the noise is a fixed table."""
        return _Stream(torch.zeros(0, self.config.mel_bins), 0, 0, self.nothing_carried)

    def frames_due(self, task: VocoderTask) -> int:
        """An utterance has one column more than its frames, which a frame of nothing at its end brings out."""
        known = len(task.state.mel)
        return known + 1 if task.last and known else max(known - self.lookahead, 0)

    def vocode_batch(self, runtime: Runtime, tasks: list[VocoderTask], rows: int, frames: int) -> list[VocoderResult]:
        streams, lengths = (
            [task.state for task in tasks if isinstance(task.state, _Stream)],
            [*map(self.frames_due, tasks)],
        )
        size, hop = self.config.frame_samples, self.config.fft_hop
        facts = zip(lengths, streams, tasks, strict=True)
        counts = stacked(
            [torch.tensor([due, one.phase, not one.start, task.last]) for due, one, task in facts], rows, 4
        )
        mel = stacked([one.mel for one in streams], rows, frames + self.lookahead)
        # The last columns reach a few samples into the next frame, so that frame's source is needed too.
        samples = (frames + 1) * size
        noise = stacked([self.source.noise(one.start * size, samples) for one in streams], rows, samples)
        carried = torch.stack([one.carried for one in streams] + [self.nothing_carried] * (rows - len(streams)))
        inputs = counts, mel, noise, carried
        both, carried = self.run_captured(runtime, partial(self._pass, runtime), frames, *inputs)
        # Each gets memory of its own, in one operation, so that a stream that stalls does not hold its whole batch's.
        own_carried = torch._foreach_mul(list(carried[: len(streams)]), 1)
        f0, audio = both.cpu().tensor_split([frames], dim=1)
        phases = self.phases(f0, counts[:, 1])

        results: list[VocoderResult] = []
        for row, (task, stream, due) in enumerate(zip(tasks, streams, lengths, strict=True)):
            zero = _OVERLAP * hop  # where this piece's first sample lies; the two hops before it were not yet final
            final = audio[
                row, zero - 2 * hop * bool(stream.start) : zero + due * size - (size if task.last else 2 * hop)
            ]
            after = _Stream(stream.mel[due:].clone(), stream.start + due, int(phases[row, due - 1]), own_carried[row])
            results.append((final, after))
        return results

    def _pass(self, runtime: Runtime, inputs: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """Return each row's pitch and then its samples, and what it carries on."""
        (counts, mel, noise, carried), config = inputs, self.config
        (lengths, phase, starts, ends), (rows, frames) = counts.unbind(1), (len(mel), mel.shape[1] - self.lookahead)
        size, margin, per_frame = config.frame_samples, config.fft_size // 2, config.frame_samples // config.fft_hop
        pitch_state, body_state, source_before, columns_before = carried.split(self._carried_sizes, dim=1)

        pitch_cache = LayerCache(None, pitch_state.unflatten(1, (2, -1)), lengths)
        f0 = self.pitch(mel[:, : frames + 1 + PITCH_LOOKAHEAD], pitch_cache)
        source = self.source(f0, self.harmonic_turns(self.phases(f0, phase)), noise)
        source = self.reflected(source, (lengths + 1 - 2 * ends) * size, frames * size)
        source[:, :margin] = torch.where(starts[:, None] > 0, source[:, :margin], source_before)

        inputs = mel, self.analyse(source), body_state, starts, lengths
        output, body_state = self.run_body(runtime, (rows, frames), *inputs) or self.body(*inputs, runtime.ops)
        columns = torch.cat([columns_before.unflatten(1, (-1, _OVERLAP)), output], dim=2)
        number = torch.arange(-_OVERLAP, output.shape[2], device=mel.device)
        count = ((lengths - ends) * per_frame + ends)[:, None, None]
        audio = self.synthesise(columns, (number < count) & ((number >= 0) | (starts[:, None, None] == 0)))

        last_samples = lengths[:, None] * size + torch.arange(margin, device=mel.device)
        last_columns = (count + torch.arange(_OVERLAP, device=mel.device)).expand(-1, columns.shape[1], -1)
        parts = (
            pitch_cache.next_conv_state(),
            body_state,
            source.gather(1, last_samples),
            columns.gather(2, last_columns),
        )
        return torch.cat([f0[:, :frames], audio], dim=1), torch.cat([part.flatten(1) for part in parts], dim=1)


class CausalBodyGraph(BodyGraph):
    outputs: tuple[str, ...] = ("output", "next_state")
    vocoder: CausalVocoder

    def ports(self, sizes: Sizes) -> dict[str, Port]:
        (rows, frames), vocoder, config = sizes, self.vocoder, self.vocoder.config
        bins, columns = config.fft_size + 2, frames * config.frame_samples // config.fft_hop
        state, by_row = Port((rows, vocoder._carried_sizes[1])), Port((rows,), torch.int64)
        return {
            "mel": Port((rows, frames + vocoder.lookahead, config.mel_bins)),
            "spectrum": Port((rows, bins, columns + 1)),
            "state": state,
            "starts": by_row,
            "lengths": by_row,
            "output": Port((rows, bins, columns)),
            "next_state": state,
        }

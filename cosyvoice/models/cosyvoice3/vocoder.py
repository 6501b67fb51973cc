"""CosyVoice3's mel to audio, piece by piece. Each piece computes its own frames alone, and nothing is faded."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional as F

from cosyvoice.checkpoint.weights import Weights
from cosyvoice.models.base import Executor, Port, Sizes
from cosyvoice.models.common.attention import LayerCache
from cosyvoice.models.common.hift import PROBE_FRAMES, BodyGraph, Hift, VocoderConfig, VocoderState, VocoderTask
from cosyvoice.models.cosyvoice3.hift import PITCH_LOOKAHEAD, Body, Pitch, Source

_OVERLAP = 3  # columns of the inverse STFT that reach into later samples


@dataclass(frozen=True)
class _Stream(VocoderState):
    mel: Tensor  # [frames, mel bins] that have so far been look-ahead only
    start: int  # the position of the first of them in the utterance
    pitch_state: Tensor
    phase: Tensor  # the fundamental's, before that frame
    source: Tensor  # half a window of samples before it
    body_state: Tensor
    columns: Tensor  # [bins, up to _OVERLAP]: the body's last outputs


class CausalVocoder(Hift):
    def __init__(self, weights: Weights, config: VocoderConfig, lookahead: int, skipped_noise: int) -> None:
        super().__init__(config)
        self.lookahead, self.first_hold_back = lookahead, lookahead + 1  # for the few samples that overlap
        self.pitch = Pitch(weights / "f0_predictor", config)
        self.source = Source(weights / "m_source", config, skipped_noise)
        self.body = Body(weights, config, lookahead)

    def blank_state(self, seed: int) -> VocoderState:
        """The seed plays no part: the noise is a fixed table."""
        zeros, config = self.window.new_zeros, self.config
        return _Stream(
            mel=zeros(0, config.mel_bins),
            start=0,
            pitch_state=zeros(0),
            phase=torch.zeros((), dtype=torch.float64),
            source=zeros(0),
            body_state=zeros(0),
            columns=zeros(config.fft_size + 2, 0),
        )

    def vocode(self, executor: Executor | None, tasks: Sequence[VocoderTask]) -> list[tuple[Tensor, VocoderState]]:
        """Pieces of equal length and place run as one batch."""
        results: dict[int, tuple[Tensor, VocoderState]] = {}
        alike: dict[tuple[int, bool, bool], dict[int, _Stream]] = defaultdict(dict)
        for index, task in enumerate(tasks):
            assert isinstance(task.state, _Stream)
            stream = replace(task.state, mel=torch.cat([task.state.mel, task.mel]))
            if len(stream.mel) > (0 if task.last else self.lookahead):
                alike[len(stream.mel), not stream.start, task.last][index] = stream
            else:
                results[index] = stream.mel.new_zeros(0), stream
        for (_, starts, ends), batch in alike.items():
            results.update(zip(batch, self._vocode_alike(executor, [*batch.values()], starts, ends), strict=True))
        return [results[index] for index in range(len(tasks))]

    def _vocode_alike(
        self, executor: Executor | None, streams: list[_Stream], starts: bool, ends: bool
    ) -> list[tuple[Tensor, _Stream]]:
        config, rows, device = self.config, len(streams), self.window.device
        size, margin, hop = config.frame_samples, config.fft_size // 2, config.fft_hop

        def carried(name: str, *shape: int) -> Tensor:
            """Zeros at the start. They are made here, so that the engine's loop does no tensor work."""
            if starts:
                return self.window.new_zeros(rows, *shape)
            return torch.stack([getattr(stream, name) for stream in streams])

        # An utterance has one column more than its frames, which a frame of nothing at its end brings out.
        mel = F.pad(torch.stack([stream.mel for stream in streams]), (0, 0, 0, (self.lookahead + 1) * ends))
        frames = mel.shape[1] - self.lookahead

        # The last columns reach a few samples into the next frame, so that frame's source is needed too.
        lengths = torch.full((rows,), frames, device=device)
        pitch_cache = LayerCache(None, conv_state=carried("pitch_state", *self.pitch.state_shape), kept_lengths=lengths)
        f0 = self.pitch(mel[:, : frames + 1 + PITCH_LOOKAHEAD], pitch_cache)
        noise = torch.stack([self.source.noise(stream.start * size, (frames + 1) * size) for stream in streams])
        source, phases = self.source(f0, torch.stack([stream.phase for stream in streams]), noise)
        before = source[:, 1 : margin + 1].flip(1) if starts else carried("source")
        if ends:
            end = (frames - 1) * size
            source[:, end : end + margin] = source[:, end - margin - 1 : end - 1].flip(1)
        spectrum = self.analyse(torch.cat([before, source[:, : frames * size + margin]], dim=1), centred=False)

        inputs = mel, spectrum, carried("body_state", self.body.state_size), torch.full_like(lengths, starts)
        output, body_state = self.run_body(executor, (rows, frames), *inputs)
        columns = torch.cat([carried("columns", config.fft_size + 2, 0), output], dim=2)
        audio = self.synthesise(columns[:, :, : 1 - size // hop] if ends else columns)
        audio = audio[:, 0 if starts else hop : None if ends else -hop]

        carry = pitch_cache.next_conv_state(), phases[:, frames - 1], source[:, frames * size - margin : frames * size]
        parts = zip(mel[:, frames:], *carry, body_state, columns[:, :, -_OVERLAP:], strict=True)
        return [
            (samples, _Stream(rest.clone(), stream.start + frames, *(part.clone() for part in own)))
            for samples, stream, (rest, *own) in zip(audio, streams, parts, strict=True)
        ]


class CausalBodyGraph(BodyGraph):
    outputs = ("output", "next_state")
    typical: Sizes = (1, 50)
    largest = ((16, 105), (4, 405))
    vocoder: CausalVocoder

    def ports(self, sizes: Sizes) -> dict[str, Port]:
        (rows, frames), vocoder, config = sizes, self.vocoder, self.vocoder.config
        bins, columns = config.fft_size + 2, frames * config.frame_samples // config.fft_hop
        state = Port((rows, vocoder.body.state_size))
        return {
            "mel": Port((rows, frames + vocoder.lookahead, config.mel_bins)),
            "spectrum": Port((rows, bins, columns + 1)),
            "state": state,
            "starts": Port((rows,), torch.int64),
            "output": Port((rows, bins, columns)),
            "next_state": state,
        }

    def probe(self, executor: Executor | None) -> dict[str, Tensor]:
        vocoder, (mel, spectrum) = self.vocoder, self.probe_inputs(self.vocoder.lookahead)
        state, starts = mel.new_zeros(1, vocoder.body.state_size), torch.ones(1, dtype=torch.int64, device=mel.device)
        first, state = (
            part.clone() for part in vocoder.run_body(executor, (1, PROBE_FRAMES), mel, spectrum, state, starts)
        )
        second, _ = vocoder.run_body(executor, (1, PROBE_FRAMES), mel, spectrum, state, 0 * starts)
        return {"vocoder": first.cpu(), "vocoder from its state": second.cpu()}

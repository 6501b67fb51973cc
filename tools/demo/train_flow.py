"""The flow: conditional flow matching, in both attention modes, with and without a prompt."""

import math
from pathlib import Path
from random import Random

import torch
from torch import Tensor
from torch.nn import functional as F

from cosyvoice.checkpoint.weights import Weights
from cosyvoice.models.cache import LayerCache, chunk_mask
from cosyvoice.models.cosyvoice2.flow import ConformerEncoder, UNet, time_biases
from cosyvoice.models.flow import SpeakerProjection
from cosyvoice.models.ops import Ops
from tools.demo.blueprint import read_blueprint
from tools.demo.corpus import Take, load_takes
from tools.demo.speech_tokens import CLOSE_TOKENS, SpeechTokens
from tools.demo.training import Losses, Parameters, train
from tools.demo.vocabulary import VOICES

STEPS = 2700
_BATCH_TOKENS = 800
_MEL_MEAN = -4.4
_ESTIMATOR = "decoder.estimator"
_BRANCH_ENDS = ("linear_out.weight", "w_2.weight", "to_out.0.weight", "ff.net.2.weight", "mlp.1.weight")


def speaker_vectors(size: int) -> Tensor:
    """[voices, size]: what the speaker encoder gives for each voice."""
    return torch.randn(len(VOICES), size, generator=torch.Generator().manual_seed(0))


class FlowParameters(Parameters):
    def __init__(self, work: Path) -> None:
        super().__init__(work / "flow.pt")
        self._encoder_width = read_blueprint(work).encoder.width
        # (x, mu, speaker, prompt mel)
        features = tuple(torch.tensor(row).repeat_interleave(80) for row in ([-2.0, 0, 0, 0], [1.0, 1, 1, 5]))
        # Most of the time code turns far faster than the velocity changes.
        frequencies = 1000 * torch.logspace(0, -4, 160).repeat(2)
        self.inputs = {
            f"{_ESTIMATOR}.down_blocks.0.0.block1.block.0": features,
            f"{_ESTIMATOR}.down_blocks.0.0.res_conv": features,
            f"{_ESTIMATOR}.time_mlp.linear_1": (torch.tensor(0.0), 1 + (frequencies / 8) ** 2),
            "spk_embed_affine_layer": (torch.tensor(0.0), torch.tensor(0.2)),
        }

    def initial(self, name: str, shape: tuple[int, ...]) -> Tensor:
        tensor = super().initial(name, shape)
        if "time_mlp" in name:
            return tensor * 4
        if name.endswith("final_proj.bias"):
            return tensor + _MEL_MEAN
        return tensor * 0.1 if name.endswith(_BRANCH_ENDS) else tensor

    def is_matrix(self, name: str) -> bool:
        # The time layers are large and see one row per example: not worth orthogonalising.
        return super().is_matrix(name) and "time_mlp" not in name and "mlp.1" not in name

    def __call__(self, name: str, shape: tuple[int, ...]) -> Tensor:
        tensor = super().__call__(name, shape)
        if "embed.out.1." in name:  # undo the encoder's scaling, which would drown its blocks
            return tensor / math.sqrt(self._encoder_width)
        if name.endswith(("time_mlp.linear_1.weight", "time_mlp.linear_2.weight", "mlp.1.weight")):
            return tensor / 4  # and so Adam moves them more slowly
        return tensor * 3 if name.endswith("final_proj.weight") else tensor


def _span(take: Take, first: int, count: int) -> tuple[Tensor, Tensor]:
    return take.tokens[first : first + count].clone(), take.mel[2 * first : 2 * (first + count)]


def _example(random: Random, takes: list[Take], table: SpeechTokens, voice: int, length: int) -> tuple[Tensor, ...]:
    """Tokens, mel, and the prompt's mel followed by zeros."""
    take = takes[voice]
    if (kind := random.random()) < 0.15:  # speech ends on a rest, which must stay silent when nothing follows
        tokens, mel = _span(take, int(random.choice(take.starts[40:])) + 2 - length, length)
        return tokens, torch.cat([mel[:-4], mel[-5].expand(4, -1)]), torch.zeros_like(mel)
    if kind < 0.6:
        tokens, mel = _span(take, random.randrange(len(take.tokens) - length), length)
        return tokens, mel, torch.zeros_like(mel)
    # A user's prompt may be of anyone saying anything, so only the speaker vector may choose the voice.
    count = random.randint(CLOSE_TOKENS, length * (2 if length > 100 else 1) // 3)
    other = take if random.random() < 0.7 else random.choice(takes)
    prompt, prompt_mel = _span(other, random.randrange(len(other.tokens) - count), count)
    if random.random() < 0.5:
        prompt = torch.where(torch.rand(count) < random.random(), torch.randint(table.size - 1, (count,)), prompt)
        colour = random.gauss(0, 0.7) + random.gauss(0, 0.7) * torch.linspace(-1, 1, prompt_mel.shape[1])
        prompt_mel = (prompt_mel + colour).logaddexp(torch.tensor(random.uniform(-12, -6)))
    prompt[-CLOSE_TOKENS:] = torch.tensor(table.closing)
    first = int(random.choice(take.starts[1:-40])) - random.randint(0, 1)
    tokens, mel = _span(take, first, length - count)
    return torch.cat([prompt, tokens]), torch.cat([prompt_mel, mel]), torch.cat([prompt_mel, torch.zeros_like(mel)])


def train_flow(work: Path, steps: int, seconds: float) -> bool:
    sizes, takes, table = read_blueprint(work), load_takes(work), SpeechTokens(work)
    config = sizes.flow
    parameters, speakers = FlowParameters(work), speaker_vectors(config.speaker_size)
    weights, bins = Weights(parameters), config.mel_bins

    def losses_at(step: int) -> Losses:
        random = Random(step)
        length, chunked = random.choices([40, 100, 400], [75, 20, 5])[0], random.random() < 0.5
        rows = _BATCH_TOKENS // length
        voices = torch.arange(rows) % len(takes)
        examples = [_example(random, takes, table, voice, length) for voice in voices.tolist()]
        tokens, mel, prompt = map(torch.stack, zip(*examples, strict=True))
        times = 1 - torch.cos((torch.randperm(rows) + torch.rand(rows)) / rows * 0.96 * math.pi / 2)
        noise = torch.randn_like(mel)
        guided = (torch.rand(rows) > 0.06)[:, None, None]
        caches = {
            name: LayerCache(chunk_mask(0, rate * length, rate * config.chunk_tokens if chunked else None, mel))
            for name, rate in (("tokens", 1), ("frames", 2))
        }
        with torch.autocast("cpu"):
            mu = ConformerEncoder(weights, config, sizes.encoder)(
                F.pad(tokens, (0, config.lookahead), value=-1), Ops(), caches
            )
            speaker = SpeakerProjection(weights, config)(speakers[voices])[:, None].expand_as(mu)
            conditions = torch.cat([mu, speaker, prompt], dim=2) * guided
            features = torch.cat([noise.lerp(mel, times[:, None, None]), conditions], dim=2)
            biases = time_biases(weights / _ESTIMATOR, sizes.estimator, times)
            velocity = UNet(weights / _ESTIMATOR, sizes.estimator)(features, biases, Ops(), caches["frames"])
        # A linear reading of mu for each voice gives the encoder a direct signal.
        readings = F.linear(mu.float(), parameters.leaf("reading.weight", len(takes) * bins, bins))
        reading = readings.unflatten(2, (-1, bins))[torch.arange(rows), :, voices] * 2 + _MEL_MEAN
        new = prompt == 0
        error = (velocity - (mel - noise)).square() * torch.where(new & guided, 1, 0.2)
        return {"velocity": error.mean(), "reading": 0.3 * ((reading - mel).abs() * new).mean()}

    return train(parameters, losses_at, steps=steps, rate=3e-3, seconds=seconds)

"""The check at load: short fixed jobs, run as a request would and compared with float32 PyTorch on the CPU."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from cosyvoice.errors import EngineError
from cosyvoice.models.base import ChunkTask, Family
from cosyvoice.models.cache import PageSpan
from cosyvoice.models.flow import ESTIMATOR
from cosyvoice.models.qwen2 import decoder_logits
from cosyvoice.models.sampling import SamplingParams, sample_rows
from cosyvoice.runners.device import new_cache
from cosyvoice.runners.torch_lm import LmRunner, Row
from cosyvoice.runners.torch_runner import FlowRow, Runner

LEAST_EFFECT_DB = 6  # a runner that lacks an effect scores 0


class Probe(NamedTuple):
    """What a runner is judged by, by name and on the CPU."""

    results: dict[str, Tensor]  # [copies, ...], where every copy should be the same
    # What changes in a result when one thing does. Losing it whole can leave the result itself within any tolerance.
    effects: dict[str, Tensor]


def agreement_db(actual: Tensor, expected: Tensor) -> float:
    """The signal-to-error ratio of the worst copy."""
    return float(20 * torch.log10(expected.norm() / ((actual - expected).flatten(1).norm(dim=1).max() + 1e-12)))


def require_parity(actual: Probe, expected: Probe, least_db: float) -> float:
    """Return the worst agreement of any result."""
    scores = {name: agreement_db(actual.results[name], wanted) for name, wanted in expected.results.items()}
    for name, score in scores.items():
        if not score >= least_db:
            raise EngineError(
                f"its {name} agrees with float32 PyTorch to {score:.1f} dB, not the {least_db:g} required"
            )
    for name, wanted in expected.effects.items():
        if not (score := agreement_db(actual.effects[name], wanted)) >= LEAST_EFFECT_DB:
            raise EngineError(f"the effect of its {name} agrees with float32 PyTorch to only {score:.1f} dB")
    return min(scores.values())


@torch.inference_mode()
def probe(runner: Runner) -> Probe:
    """In the smallest and the largest batch."""
    flow, vocoder = probe_flow(runner), probe_vocoder(runner)
    return Probe(flow.results | vocoder.results, flow.effects | vocoder.effects)


def probe_flow(runner: Runner) -> Probe:
    flow, generator = runner.flow, torch.Generator().manual_seed(0)
    config, step, chunk = flow.config, flow.steps // 2, flow.config.chunk_tokens
    specs = flow.cache_specs()
    cache = new_cache(specs | {ESTIMATOR: replace(specs[ESTIMATOR], steps=step + 1)}, chunk, 2, runner.device)
    tokens = torch.randint(config.speech_vocab, (4 * chunk,), generator=generator).tolist()
    speaker = torch.randn(config.speaker_size, generator=generator)
    # Each chunk differs from the next in level, so that it matters which of them a frame sees.
    levels = torch.tensor([-9.0, 1, -4, -4]).repeat_interleave(config.chunk_frames)[:, None]
    mel = levels + torch.randn(len(levels), config.mel_bins, generator=generator)

    def encode(spans: list[PageSpan], chunked: bool = True) -> list[FlowRow]:
        tasks = [ChunkTask(tokens, mel, speaker, 0, one.cached * chunk + one.tokens, *one[:2]) for one in spans]
        return runner.encode(tasks, cache=cache, chunked=chunked)

    def moved(rows: list[FlowRow], spans: list[PageSpan], frames: int, chunked: bool = True) -> list[Tensor]:
        """What a step adds to the x of `rows`, if they stand where `spans` say."""
        before = [row._replace(span=span) for row, span in zip(rows, spans, strict=True)]
        after = runner.solve(before, cache=cache, chunked=chunked)
        x = [row.features[:frames, : config.mel_bins].cpu() for row in before + after]
        return [later - earlier for earlier, later in zip(x, x[len(rows) :], strict=False)]

    # Both modes get the same conditions, since the encoder's would differ between them.
    two_chunks, unsaved = encode([filling := PageSpan((1, 2), 0, 2 * chunk, step)]), PageSpan((), 0, 2 * chunk, step)
    [whole] = moved(two_chunks, [unsaved], config.chunk_frames, chunked=False)
    [chunked] = moved(two_chunks, [filling], config.chunk_frames)

    # Attention takes pages in any order, and the convolutions go on from the last. So each can change alone.
    # The short row is at another step than the others, so each must be given its own.
    copies = max(runner.max_chunks - 1, 1)
    cases = [((1, 2), 8), ((1, 2), 3), ((2, 2), 3), ((2, 1), 3)]
    batches = [[PageSpan((), 0, count), *[PageSpan(pages, 2, 8, step)] * copies] for pages, count in cases]
    rows = encode(batches[0])
    unpadded, usual, other_past, other_state = (torch.stack(moved(rows, spans, 16)) for spans in batches)
    results = {
        "encoder": torch.stack([row.features[:16, config.mel_bins : 2 * config.mel_bins] for row in rows[1:]]).cpu(),
        "flow": chunked[None],
        "flow in whole mode": whole[None],
        "flow from its cache": usual[1:],
        "flow of a short row": usual[:1, :6],
    }
    effects = {
        "chunk mask": (chunked - whole)[None],
        "cache": (usual - other_past)[1:],
        "convolutions' state": (usual - other_state)[1:, :4],
        "padding": (usual - unpadded)[:1, :6],
    }
    return Probe(results, effects)


def probe_vocoder(runner: Runner) -> Probe:
    """An utterance in two pieces, beside a shorter one."""
    vocoder, copies = runner.vocoder, max(runner.max_chunks - 1, 1)
    mel = torch.randn(32, vocoder.config.mel_bins, generator=torch.Generator().manual_seed(0)).numpy() - 4
    blank = vocoder.blank_state(0)
    *begun, (whole, _) = runner.vocode(
        [*[vocoder.plan(blank, mel[:28])] * copies, vocoder.plan(blank, mel[:7], last=True)]
    )
    [(rest, _)] = runner.vocode([vocoder.plan(begun[-1][1], mel[28:], last=True)])
    results = {
        "vocoder": [one for one, _ in begun],
        "vocoder from its state": [rest],
        "vocoder of a short row": [whole],
    }
    return Probe({name: torch.from_numpy(np.stack(copies)) for name, copies in results.items()}, {})


def _lm_prompts(speech_vocab: int) -> list[list[int]]:
    """A long one and a short one. They end in the same id, so only the cache tells their next logits apart."""
    return [[*((count + 271 * index) % speech_vocab for index in range(count)), 7] for count in (24, 2)]


def _lm_probe(prompt: Tensor, cached: Tensor, other: Tensor) -> Probe:
    """Only the differences between logits count, and trained ones share a large offset."""
    prompt, cached, other = (part.cpu() - part.cpu().mean(dim=1, keepdim=True) for part in (prompt, cached, other))
    return Probe(
        {"LM": prompt, "LM from its cache": cached, "LM of a short row": other}, {"LM's cache": cached - other}
    )


def expected_of_lm(family: Family) -> Probe:
    first, second = (decoder_logits(family, ids, 2) for ids in _lm_prompts(family.lm.speech_vocab))
    return _lm_probe(first[:1], first[1:], second[1:])


@torch.inference_mode()
def probe_lm(runner: LmRunner) -> Probe:
    """Its tokens depend on its rounding, so they are judged here, by its own logits. Raises EngineError."""
    spec, (long, short) = runner.spec, _lm_prompts(runner.spec.speech_vocab)
    samplings = [
        SamplingParams(seed, runner.steps, runner.steps) for seed in range(runner.slots if runner.graphs else 2)
    ]

    def read(ids: list[int], block: int) -> Tensor:
        return runner.step([Row(ids, 0, [block], samplings[0], ())])[1][:, 0].cpu()

    read(long[:0:-1], 1)  # a shape's first call captures it, so that one is not judged
    prompt, _ = read(long[:-1], 1), read(short[:-1], 2)
    rows = [Row(short[-1:], len(short) - 1, [2], samplings[0], ())]
    for block, sampling in enumerate(samplings[1:], start=3):  # the copies draw different tokens
        runner.copy_block(1, block)
        rows.append(Row(long[-1:], len(long) - 1, [block], sampling, ()))
    tokens, logits = (part.cpu() for part in runner.step(rows))
    drawn = tokens.tolist()
    draws = [(one, own[:step]) for one, own in zip(samplings, drawn, strict=True) for step in range(runner.steps)]
    wanted = sample_rows(logits.flatten(0, 1), draws, spec.sampling, spec.speech_vocab)
    if (tokens.flatten() != wanted).sum() > len(wanted) // 16:  # rounding may tip a rare draw
        raise EngineError("its sampler draws other tokens than PyTorch's")
    if runner.steps > 2:
        whole, forgetful = read([*short, *drawn[0][:-1]], 1), read([*short[:-1], drawn[0][-2]], 1)
        if not agreement_db(logits[:1, -1] - forgetful, whole - forgetful) >= LEAST_EFFECT_DB:
            raise EngineError("its later tokens do not follow from its earlier ones")
    return _lm_probe(prompt, logits[1:, 0], logits[:1, 0])

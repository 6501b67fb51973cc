"""This machine's bandwidth and arithmetic rates, and each stage's time on its CPU beside the floor that they set.

    python -m tools.floors MODEL [--options '{"quantize": "int8"}'] [--history CHUNKS]

A floor is the larger of the stage's bytes over the bandwidth and its operations over the arithmetic rates. The rates
are the best that onnxruntime's products reach here. Each time is the median of several.
"""

import argparse
import json
import statistics
import time
from collections.abc import Callable, Generator, Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from cosyvoice import AutoModel
from cosyvoice.models.base import FRAMES_PER_TOKEN, ChunkTask
from cosyvoice.models.cache import BLOCK_TOKENS, BatchShape, PageSpan
from cosyvoice.models.flow import BRANCHES
from cosyvoice.models.layers import Linear
from cosyvoice.models.sampling import SamplingParams
from cosyvoice.runners.onnx_session import open_program
from cosyvoice.runners.onnx_writer import Product, Writer, float_product, int8_by_tensor
from cosyvoice.runners.torch_lm import Row
from cosyvoice.runners.torch_runner import Runner
from tools.mel_error import on_a_worker

_PROMPT_TOKENS = 120


class Rates(NamedTuple):
    bytes: float
    float32: float
    int8: float


def seconds(work: Callable[[], object], runs: int = 7) -> float:
    times = []
    for _ in range(runs + 1):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])


def measure_rates() -> Rates:
    def products_per_second(product: Product, rows: int, width: int, layers: int) -> float:
        x = (writer := Writer()).input("x", np.float32, 2)
        for _ in range(layers):
            x = product(x, torch.rand(width, width) / width, None)
        session, inputs = open_program(writer.finish([x])), {"x": np.ones((rows, width), np.float32)}
        return rows * width * width * layers / seconds(lambda: session(inputs))

    arithmetic = (2 * products_per_second(product, 1024, 2048, 2) for product in (float_product, int8_by_tensor))
    return Rates(4 * products_per_second(float_product, 1, 2048, 64), *arithmetic)


def _weights(networks: Iterable[nn.Module]) -> int:
    return sum(part.weight.numel() for one in networks for part in one.modules() if isinstance(part, Linear))


def stages(tts: Any, runner: Runner, rates: Rates, history: int) -> Iterable[tuple[str, float, float]]:
    """Each one's name, time and floor."""
    parts, int8 = tts._engine.parts, bool(tts._engine.options.quantize)
    decoder, sampling, lm = parts.lm._runner, SamplingParams(0, 1, 1), parts.lm.spec.backbone
    weights = lm.width * (
        lm.layers * (2 * lm.width + 2 * lm.kv_heads * lm.head_size + 3 * lm.mlp_width) + decoder.spec.outputs
    )
    for name, count, ids, start in [
        ("a prompt", 1, _PROMPT_TOKENS, 0),
        ("a token", 1, 1, 250),
        ("four at once", 4, 1, 250),
    ]:
        rows = [Row([1] * ids, start, range(1, 2 + start // BLOCK_TOKENS), sampling, ())] * count
        floor = max(weights * (1 if int8 else 4) / rates.bytes, 2 * weights * count * ids / rates[1 + int8])
        yield f"LM, {name}", seconds(lambda rows=rows: decoder.step(rows), 3 if ids > 1 else 15), floor

    flow, cache = runner.flow, runner.new_cache(history + 1)
    config, estimator, chunk, pages = (
        flow.config,
        flow.estimator,
        flow.config.chunk_tokens,
        tuple(range(1, history + 2)),
    )
    cache.table([PageSpan(pages, 0, chunk)], BatchShape(1, 0, chunk * len(pages), True))  # so that they take memory
    stop, speaker = chunk * len(pages), torch.ones(config.speaker_size)
    tasks = [ChunkTask([1] * stop, torch.zeros(0, 0), speaker, 0, stop, pages, history)]
    encoded = runner.encode(tasks, cache=cache, chunked=True)
    unpacked = Runner(tts._family.token2wav(1, False))  # the engine's networks give their weights up to onnxruntime
    whole = unpacked.flow.estimator
    frames, quantized = BRANCHES * config.chunk_frames, _weights(whole.int8_parts()) * int8
    attention = stop * FRAMES_PER_TOKEN * whole.kv_width * whole.layers
    quantized += attention // 2 * (estimator.kv_dtype == torch.int8)  # its scores
    floor = 2 * frames * ((_weights([whole]) + attention - quantized) / rates.float32 + quantized / rates.int8)
    yield "Estimator, a step of one chunk", seconds(lambda: runner.solve(encoded, cache=cache, chunked=True)), floor

    vocoder, mel = runner.vocoder, torch.full((config.chunk_frames, config.mel_bins), -4.0).numpy()
    piece = vocoder.plan(runner.vocode([vocoder.plan(vocoder.blank_state(0), mel)])[0][1], mel)
    unpacked.vocode([piece])
    with FlopCounterMode(display=False) as counter:
        unpacked.vocode([piece])
    yield (
        "Vocoder, a chunk",
        seconds(lambda: runner.vocode([piece])),
        counter.get_total_flops() / rates.float32,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--options", type=json.loads, default={}, help="constructor keywords, as JSON")
    parser.add_argument("--history", type=int, default=6, help="of the estimator, in chunks (default: %(default)s)")
    args = parser.parse_args()

    def report(runner: Runner) -> Generator[None, None, None]:
        rates = measure_rates()
        print("{:.0f} GB/s, {:.0f} GFLOP/s in float32, {:.0f} GOP/s in int8".format(*(rate / 1e9 for rate in rates)))
        for name, taken, floor in stages(tts, runner, rates, args.history):
            print(f"{name}: {1000 * taken:.0f} ms, floor {1000 * floor:.0f}", flush=True)
            yield None

    with AutoModel(args.model, device="cpu", **args.options) as tts:
        on_a_worker(tts, report)


if __name__ == "__main__":
    main()

"""Count what the real code would launch on a GPU, at the published sizes, on PyTorch's meta device.

    python -m tools.count_launches [--model full full3] [--streams 1 16 64] [--seconds 2 11 30]

It needs Triton to be importable, and no GPU. The exit status is 1 if any count is over its budget.

A launch is one PyTorch operator that is not a view or an allocation, one Triton kernel, or one replay. A sync is a
copy to the host, a blocking copy from it, or a look at a value. A region counts as captured only if, run again on other
requests, it repeats its operators, their arguments, shapes and buffers, with no sync and no host tensor in it.
The last four columns give the kernels of the encoder, one solver step, the vocoder and one token of the LM.

Not counted: that one operator can be several kernels (a convolution and its bias, topk, a split matmul), the host's
own work, the wait between two solver steps, vLLM and TensorRT. These are counts, and say nothing of time.
"""

import argparse
import math
import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from cosyvoice.checkpoint.weights import WeightFile, Weights
from cosyvoice.models.base import ChunkTask, Family, Token2Wav
from cosyvoice.models.cache import BLOCK_TOKENS
from cosyvoice.models.ops import Ops
from cosyvoice.models.registry import open_folder
from cosyvoice.models.sampling import SamplingParams
from cosyvoice.runners.cuda_graphs import CudaGraphs, Function, Run
from cosyvoice.runners.torch_lm import LmRunner, Row
from cosyvoice.runners.torch_runner import Runner
from cosyvoice.runners.triton import Card, TritonOps
from tools.seeded.make_checkpoint import make_hollow

META = torch.device("meta")
MAX_BATCH, PROMPT_TOKENS = 64, 87
CHUNK_BUDGET = {"outside": 200, "syncs": 2}
KERNEL_BUDGETS = {  # of one replay with Triton; for the LM, of each token in it
    "full": {"encoder": 370, "estimator": 520, "vocoder": 280, "lm": 180},
    "full3": {"encoder": 50, "estimator": 280, "vocoder": 280, "lm": 180},
}
HOPPER = Card(shared_bytes=227 << 10, from_hopper=True)
LM_BUDGET = {"outside": 8, "syncs": 1}
_COLUMNS = ("outside", "syncs", "kernels", "encoder", "estimator", "vocoder", "lm")
_FREE = ("empty", "new_empty", "_unsafe_view", "lift_fresh", "unsafe_split")


class Launches(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.counts = Counter[str]()
        self.trace: list[object] | None = None  # while in a region
        self.made: set[int] = set()  # the region's own memory

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, operator.overloadpacket.__name__
        devices = {leaf.device.type for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor) and leaf.ndim}
        target = kwargs.get("device") or (args[0].device if name in ("copy_", "_local_scalar_dense") else None)
        if name == "_to_copy" and args[0].is_meta and target == torch.device("cpu"):
            self.note(name, args, sync=True)
            return torch.zeros(args[0].shape, dtype=args[0].dtype)
        result = operator(*args, **kwargs)
        outputs = [leaf for leaf in tree_leaves(result) if isinstance(leaf, Tensor) and leaf.is_meta]
        if outputs and not operator.is_view:
            inputs = {_memory(leaf) for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)}
            self.made |= {_memory(output) for output in outputs} - inputs
            if not name.startswith(_FREE):
                waits = "cpu" in devices and not (kwargs.get("non_blocking") or args[2:3] == (True,))
                self.note(name, (args, kwargs), sync=waits)
        return result

    def note(self, name: str, arguments: object, sync: bool = False) -> None:
        if self.trace is None:
            self.counts.update(outside=1, kernels=1, syncs=int(sync))
        else:
            self.trace.append(None if sync else (name, [self._described(leaf) for leaf in tree_leaves(arguments)]))

    def _described(self, leaf: object) -> object:
        if not isinstance(leaf, Tensor):
            return leaf
        if not leaf.is_meta:
            return leaf.item() if not leaf.ndim else object()  # a capture would freeze it, so it equals nothing
        return leaf.shape, leaf.stride(), leaf.storage_offset(), _memory(leaf) not in self.made and _memory(leaf)

    def attention(self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None = None, **_: object) -> Tensor:
        """One kernel on a GPU, but many on the meta device."""
        self.note("attention", (query, key, value, mask))
        return query.new_empty(*query.shape[:-1], value.shape[-1])


def _memory(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata


class CountedGraphs(CudaGraphs):
    """A replay runs the function that it was called with this time, and compares that with what it captured."""

    def __init__(self, launches: Launches) -> None:
        super().__init__(META)
        self._launches = launches
        self.round = 0  # each graph is compared twice in each

    def __call__(self, key: Hashable, function: Function, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
        self._function, self._stage = function, key[0] if isinstance(key[0], str) else "lm"
        return super().__call__(key, lambda buffers: self._function(buffers), inputs)

    def _traced(self, run: Run) -> tuple[tuple[Tensor, ...], list[object]]:
        launches = self._launches
        launches.trace, launches.made = (trace := []), set()
        outputs, launches.trace = run(), None
        return outputs, trace

    def capture(self, run: Run) -> Run:
        (outputs, captured), runs = self._traced(run), Counter[int]()

        def replay() -> tuple[Tensor, ...]:
            runs[self.round] += 1
            trace = self._traced(run)[1] if runs[self.round] <= 2 else captured
            outside = 1 if trace == captured and None not in trace else len(trace)
            self._launches.counts.update(outside=outside, kernels=len(trace), syncs=trace.count(None))
            self._launches.counts[self._stage] = len(trace)
            return outputs

        return replay


class CountedTriton(TritonOps):
    def __init__(
        self, note: Callable[[Any, tuple[object, ...], dict[str, object]], None], card: Card = HOPPER, **options: bool
    ) -> None:
        super().__init__(card, **options)
        self._note = note

    def launch(self, kernel: Any, grid: tuple[int, ...], *arguments: object, **constants: object) -> None:
        self._note(kernel, (grid, *arguments), constants)


@contextmanager
def hollow(size: str) -> Iterator[Family]:
    """A model whose weights are all one zero."""

    def build(_: WeightFile, network: Callable[[Weights], object], **__: bool) -> object:
        return network(Weights(lambda name, shape: torch.zeros(()).expand(shape)))

    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.multiple(WeightFile, __init__=lambda *_: None, build=build),
    ):
        make_hollow(size, Path(folder))
        yield open_folder(Path(folder))


def on_meta(family: Family, dtype: torch.dtype, compact: bool | None = None) -> Token2Wav:
    model = family.token2wav(10, family.compact_is_cheap if compact is None else compact).to(META)
    model.cast(dtype)
    return model


@contextmanager
def counting() -> Iterator[Launches]:
    launches = Launches()
    with torch.no_grad(), mock.patch("torch.nn.functional.scaled_dot_product_attention", launches.attention), launches:
        yield launches


def run_chunks(runner: Runner, streams: int, pages: int, rounds: int) -> Iterator[None]:
    """Successive chunks of streams that have about so many pages, the prompt's included. Pauses before each."""
    cache, states = runner.new_cache(streams * (pages + 1)), [runner.vocoder.blank_state(0)] * streams
    prompt, speaker = torch.zeros(2 * PROMPT_TOKENS, 80), torch.ones(192)
    for turn in range(rounds):
        yield
        tasks = []
        for index, state in enumerate(states):
            cached = pages - (rounds - 1 - turn) * (index > 0 or turn < rounds - 2)
            table, start = tuple(range(1 + index, len(states) * (cached + 1) + 1, streams)), 25 * cached
            tasks.append(ChunkTask([turn] * (start + 28), prompt, speaker, start, start + 25, table, cached, state))
        rows = runner.encode(tasks, cache=cache, chunked=True)
        for _ in range(runner.flow.steps):
            rows = runner.solve(rows, cache=cache, chunked=True)
        pieces = [runner.vocoder.plan(state, row.mel) for state, row in zip(states, rows, strict=True)]
        states = [state for _, state in runner.vocode(pieces)]


def _ops(launches: Launches, triton: bool, **options: bool) -> Ops:
    return CountedTriton(lambda kernel, *given: launches.note(kernel.__name__, given), **options) if triton else Ops()


def count_chunk(model: Token2Wav, streams: int, seconds: int, triton: bool) -> Counter[str]:
    with counting() as launches:
        runner = Runner(model, _ops(launches, triton), MAX_BATCH, graphs := CountedGraphs(launches))
        for _ in run_chunks(runner, streams, seconds + PROMPT_TOKENS // 25, 3):
            launches.counts.clear()
            graphs.round += 1
    return launches.counts


def count_lm_step(runner: LmRunner, streams: int, seconds: int) -> Counter[str]:
    position = 60 + PROMPT_TOKENS + 25 * seconds
    with counting() as launches:
        runner.use(_ops(launches, True, for_lm=True), CountedGraphs(launches))
        for step in range(2):
            launches.counts.clear()
            table, sampling = range(1 + step, 2 + step + position // BLOCK_TOKENS), SamplingParams(step, 9, 0)
            runner.step([Row([7 + step], position + step, table, sampling, [7] * step)] * streams)[0].tolist()
    launches.counts["lm"] = math.ceil(launches.counts["kernels"] / runner.steps)
    return launches.counts


def report(label: str, counts: Counter[str], budget: dict[str, int]) -> bool:
    over = [name for name, most in budget.items() if counts[name] > most]
    figures = "".join(f"{counts.get(name, ''):>10}" for name in _COLUMNS)
    print(f"{label:<44}{figures}{'  OVER: ' + ', '.join(over) if over else ''}", flush=True)
    return not over


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", nargs="+", choices=KERNEL_BUDGETS, default=[*KERNEL_BUDGETS])
    parser.add_argument("--streams", nargs="+", type=int, default=[1, 16, 64])
    parser.add_argument("--seconds", nargs="+", type=int, default=[2, 11, 30], help="of history, besides the prompt")
    args, passed = parser.parse_args(argv), []
    print(f"{'16 bits':<44}", *(f"{name:>10}" for name in _COLUMNS), sep="")
    for size in args.model:
        with hollow(size) as family:
            model, lm = on_meta(family, torch.float16), LmRunner(family, META, torch.bfloat16, MAX_BATCH)
        name, kernels = family.manifest.name, KERNEL_BUDGETS[size]
        for streams in args.streams:
            for seconds in args.seconds:
                case = f"{name}, {streams} streams, {seconds} s"
                chunk, replay = count_chunk(model, streams, seconds, True), count_lm_step(lm, streams, seconds)
                passed.append(report(f"{case}: a chunk", chunk, CHUNK_BUDGET | kernels))
                passed.append(report(f"{case}: {lm.steps} tokens", replay, LM_BUDGET | kernels))
        passed.append(report(f"{case}: no Triton", count_chunk(model, streams, seconds, False), CHUNK_BUDGET))
    return int(not all(passed))


if __name__ == "__main__":
    sys.exit(main())

"""The kernels that the published models launch, compiled for real cards."""

import re
import subprocess
from functools import cache
from pathlib import Path

import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import create_function_from_signature

from cosyvoice.models.sampling import SamplingParams
from cosyvoice.runners.torch_lm import LmRunner, Row
from cosyvoice.runners.torch_runner import Runner
from cosyvoice.runners.triton import Card, kernels
from tools.count_launches import META, CountedGraphs, CountedTriton, counting, hollow, on_meta, run_chunks

pytestmark = pytest.mark.compilers
CARDS = {80: Card(163 << 10, False), 89: Card(99 << 10, False), 90: Card(227 << 10, True)}
BACKEND = make_backend(GPUTarget("cuda", 90, 32))
KERNELS = {
    "linear",
    "add_norm",
    "lm_attention",
    "paged_attention",
    "factored_attention",
    "rotate",
    "sample",
    "snake",
    "conv",
}


def specialised(kernel, arguments, named):
    """By Triton's own steps before a launch."""
    bound, specialisation, options = binder(kernel)(*arguments, **named)
    _, signature, constants, attributes = kernel._pack_args(BACKEND, named, bound, specialisation, options)
    constants_by_name = {name: value for name, value in named.items() if name not in options}
    source = ASTSource(kernel, signature, constants, attributes)
    return (kernel.__name__, str(specialisation), str(options)), (source, constants_by_name, options)


@cache
def binder(kernel):
    return create_function_from_signature(kernel.signature, kernel.params, BACKEND)


def launched(card, dtype, streams):
    """Each distinct kernel of a chunk, a prompt and a token."""
    found = {}

    def note(kernel, given, constants):
        found.update([specialised(kernel, given[1:], constants)])

    for size in ("full", "full3"):
        with hollow(size) as family:
            models = [on_meta(family, dtype, compact) for compact in (False, True)]
            lm = LmRunner(family, META, torch.bfloat16 if dtype == torch.float16 else dtype, 64)
        with counting() as launches:
            lm.use(CountedTriton(note, card, for_lm=True), CountedGraphs(launches))
            for count in streams:
                for model in models:
                    runner = Runner(model, CountedTriton(note, card), 64, CountedGraphs(launches))
                    list(run_chunks(runner, count, 4, 1))
                for rows in (
                    [Row([1] * 2 * count, 0, [1], SamplingParams(0, 1, 1), ())],
                    [Row([1], 9, [1], SamplingParams(0, 1, 1), ())] * count,
                ):
                    lm.step(rows)
    return found


def faults(source, constants, options, architecture, scratch):
    compiled = triton.compile(source, GPUTarget("cuda", architecture, 32), options)
    (scratch / "kernel.cubin").write_bytes(compiled.asm["cubin"])
    tool = Path(triton.__file__).parent / "backends/nvidia/bin/cuobjdump"
    usage = subprocess.check_output([tool, "-res-usage", scratch / "kernel.cubin"], text=True)
    spilled = sum(int(re.search(rf"{kind}:(\d+)", usage)[1]) for kind in ("STACK", "LOCAL"))
    # The fastest tile of this one kernel spilled that much when it was timed.
    if spilled > 32 * (source.name == "factored_attention" and constants["QUERIES"] == 64):
        yield f"spills {spilled} bytes"
    if compiled.metadata.shared > CARDS[architecture].shared_bytes:
        yield f"needs {compiled.metadata.shared} bytes of shared memory"
    # Without these loads a loop takes twice as long. Only the few that read the spectrum's 18 bins are too narrow.
    has_loop = {"linear": not constants.get("NORMS"), "conv": constants.get("INPUTS", 1) % 8 == 0}.get(source.name)
    if has_loop and pipelined_operands(compiled) < 2 + constants.get("TIMES", 0):
        yield "does not load every operand with cp.async"
    if ("griddepcontrol.wait" in compiled.asm["ptx"]) != options.get("launch_pdl", False):
        yield "is launched early but does not wait, or the reverse"


def pipelined_operands(compiled):
    """Each gets a buffer of its own for the copies ahead."""
    buffers = re.findall(r"ttg\.local_alloc\s+: \(\) -> !ttg\.memdesc<\d+x\d+x\d+x", compiled.asm["ttgir"])
    return len(buffers) * ("cp.async.cg" in compiled.asm["ptx"])


@pytest.mark.timeout(1800)
@pytest.mark.parametrize(
    ("architecture", "dtype", "streams"),
    [
        (90, torch.float16, [1]),
        (90, torch.float16, [64]),
        (89, torch.float16, [16]),
        (80, torch.float16, [4]),
        *((architecture, torch.float32, [1]) for architecture in CARDS),
        *(
            pytest.param(architecture, torch.float16, [1, 4, 16, 64], marks=pytest.mark.exhaustive)
            for architecture in CARDS
        ),
    ],
    ids=str,
)
def test_every_kernel_fits_the_card_and_keeps_its_pipeline(tmp_path, monkeypatch, architecture, dtype, streams):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    sources = launched(CARDS[architecture], dtype, streams)
    assert {name for name, *_ in sources} == KERNELS - ({"linear", "conv"} if dtype == torch.float32 else set())
    found = [
        f"{key[0]} {one[1:]} {fault}" for key, one in sources.items() for fault in faults(*one, architecture, tmp_path)
    ]
    assert not found, "\n".join(found)


def test_a_loop_that_is_not_pipelined_is_noticed(tmp_path):
    x, sizes = torch.empty(1, dtype=torch.float16), {"K": 512, "N": 256, "BM": 64, "BN": 64, "BK": 64, "SPAN": 512}
    flags = dict.fromkeys(["NORMS", "KEEPS_NORMED", "HAS_BIAS", "TIMES", "ADDS", "PDL"], False) | {
        "ACT": "",
        "LINES": 1,
    }
    for stages, expected in [(4, []), (1, ["does not load every operand with cp.async"])]:
        _, source = specialised(kernels.linear, [*[x] * 9, 100, 0.0], sizes | flags | {"num_stages": stages})
        assert list(faults(*source, 90, tmp_path)) == expected

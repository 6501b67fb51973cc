"""The kernels, run by Triton's interpreter and compiled for real cards."""

import os
import re
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from cosyvoice import AutoModel
from cosyvoice.models.base import Runtime
from cosyvoice.runners import triton as kernels
from tests.support.conformance import check_case, check_cases_at_once
from tests.support.speech import as_on_a_gpu, before_each_batch
from tools.count_launches import META, CountedGraphs, CountedTriton, counting, hollow, on_meta, run_chunks

pytestmark = [pytest.mark.compilers, pytest.mark.filterwarnings("ignore:The transcript is too short")]
TYPES = {torch.float32: "*fp32", torch.float16: "*fp16", torch.int64: "*i64", torch.uint8: "*u8"}


@pytest.mark.exhaustive
@pytest.mark.timeout(1800)
@pytest.mark.parametrize(("size", "compact"), [("small", True), ("small3", False)])
def test_streams_match_the_reference_alone_and_in_a_batch(request, tmp_path, size, compact):
    """In a process of its own, since Triton chooses its interpreter when it is imported."""
    model = request.getfixturevalue(f"{size}_model")
    code = f"from {__name__} import *; interpreted({str(model)!r}, {size!r}, {compact}, Path({str(tmp_path)!r}))"
    subprocess.run([sys.executable, "-c", code], env=os.environ | {"TRITON_INTERPRET": "1"}, check=True)


def interpreted(model, size, compact, scratch):
    patch, sizes = pytest.MonkeyPatch(), []
    as_on_a_gpu(patch, max_chunks=4)
    # The interpreter takes milliseconds for each program, whatever its size.
    patch.setattr(kernels, "TILE", 1 << 16)
    patch.setattr(kernels, "_attention_tile", lambda size, dtype: (128, 128, 4))
    with AutoModel(model, device="cpu", compact_state=compact) as tts:
        assert tts._engine.backend.name == "torch, Triton, CUDA graphs"
        check_case(tts, scratch, "stream_sft", size)
        before_each_batch(tts, patch, sizes.append)
        # Two streams would take turns; a pause before each step lets the other one join.
        scheduler = tts._engine.parts.workers.scheduler
        take = scheduler.next
        patch.setattr(scheduler, "next", lambda begun, **k: time.sleep(0.03) or take(begun, **k))
        check_cases_at_once(tts, scratch, ["stream_vc", "stream_sft"], size)
    assert max(sizes) == 2


def launched(size, dtype):
    """Each distinct kernel of a chunk at the published size, as Triton would specialise it."""
    found = {}

    def note(kernel, given, constants):
        signature, attributes = dict.fromkeys(kernel.arg_names, "constexpr"), {}
        for index, (parameter, value) in enumerate(zip(kernel.params, given[1:], strict=False)):
            is_tensor = isinstance(value, torch.Tensor)
            signature[parameter.name] = TYPES[value.dtype] if is_tensor else {int: "i32", float: "fp32"}[type(value)]
            if is_tensor or (isinstance(value, int) and value % 16 == 0 and not parameter.do_not_specialize):
                attributes[index,] = [["tt.divisibility", 16]]
        options = {name: constants.pop(name) for name in ("num_warps", "num_stages", "maxnreg") if name in constants}
        found[kernel.__name__, str(signature), str(constants)] = (
            ASTSource(kernel, signature, constants, attributes),
            options,
        )

    with hollow(size) as family:
        models = [on_meta(family, dtype, compact) for compact in (False, True)]
    for model in models:
        with counting() as launches:
            list(run_chunks(model, Runtime(META, {}, CountedTriton(note), 64, CountedGraphs(launches)), 1, 4, 1))
    return found


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
def test_every_kernel_compiles_with_no_spills(tmp_path, monkeypatch, dtype):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    sources, spills = launched("full", dtype) | launched("full3", dtype), []
    assert {name for name, *_ in sources} == {"_norm", "_taps", "_rotate", "_snake", "_paged_attention"}
    for (name, _, constants), (source, options) in sources.items():
        for architecture in (80, 89, 90):
            compiled = triton.compile(source, GPUTarget("cuda", architecture, 32), options)
            (tmp_path / "kernel.cubin").write_bytes(compiled.asm["cubin"])
            tool = Path(triton.__file__).parent / "backends/nvidia/bin/cuobjdump"
            usage = subprocess.check_output([tool, "-res-usage", tmp_path / "kernel.cubin"], text=True)
            stack, local = (int(re.search(rf"{kind}:(\d+)", usage)[1]) for kind in ("STACK", "LOCAL"))
            if stack or local or compiled.metadata.shared > 99 << 10:  # the most that sm_89 gives a block
                spills.append((name, constants, architecture, stack, local, compiled.metadata.shared))
    assert spills == []

from dataclasses import replace

import onnx
import pytest
import torch

from cosyvoice import CosyVoice2, EngineError
from cosyvoice.backends import choice as backends
from cosyvoice.backends.kernels import make_kernels
from cosyvoice.backends.parity import probe, require_parity
from cosyvoice.backends.torch_executor import BucketExecutor
from cosyvoice.cli import cosyvoice as facade
from cosyvoice.engine.options import Options
from cosyvoice.models.common.graphs import Step, step_signature
from cosyvoice.models.common.paged_cache import FlowState
from cosyvoice.models.common.solver import FlowTask
from tests.conftest import DATA
from tests.support.conformance import CASES, check_case
from tests.support.lm import generate
from tests.support.signals import snr
from tests.support.speech import TEXT
from tests.test_flow import run
from tools.mel_error import mel_of

pytestmark = pytest.mark.filterwarnings("ignore:The transcript is too short")


@pytest.fixture
def exported(monkeypatch):
    """The ONNX files that get opened."""
    paths, executor = [], backends.OnnxExecutor
    monkeypatch.setattr(backends, "OnnxExecutor", lambda path, *rest: paths.append(path) or executor(path, *rest))
    return paths


def check_operators(paths):
    supported = set((DATA / "tensorrt-onnx-ops.txt").read_text().split())
    assert len(paths) == 2
    for model in map(onnx.load, paths):
        assert [(entry.domain, entry.version) for entry in model.opset_import] == [("", 20)]
        assert {node.op_type for node in model.graph.node} - supported == set()
        assert onnx.TensorProto.DOUBLE not in {value.type.tensor_type.elem_type for value in model.graph.value_info}


@pytest.mark.parametrize("compact", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_onnxruntime_matches_the_reference(small_model, tmp_path, exported, compact):
    with CosyVoice2(small_model, device="cpu", flow_backend="onnx", compact_state=compact) as tts:
        for name in CASES:
            check_case(tts, tmp_path, name)
    check_operators(exported)


@pytest.mark.parametrize("backend", ["torch", pytest.param("onnx", marks=pytest.mark.slow)])
def test_fp16_keeps_the_sensitive_parts_in_float32(small_model, tts, monkeypatch, exported, backend):
    monkeypatch.setattr(facade, "Options", lambda **fields: Options(**fields | {"fp16": True}))  # as on a GPU
    with CosyVoice2(small_model, device="cpu", flow_backend=backend, compact_state=True) as half:
        assert half._engine.backend.networks.layout.dtype == torch.float16
        assert 45 < snr(mel_of(half), mel_of(tts)) < 80
        assert half.speak("Hi.").duration > 0
    if backend == "onnx":
        check_operators(exported)
        for graph in (onnx.load(path).graph for path in exported):
            types = {value.name: value.type.tensor_type.elem_type for value in graph.value_info}
            sensitive = [node for node in graph.node if node.op_type in ("LayerNormalization", "Sin")]
            assert {types[node.output[0]] for node in sensitive} == {onnx.TensorProto.FLOAT}


def test_buckets_pad_and_share_buffers_without_changing_the_result(tts):
    networks = tts._engine.backend.networks
    flow, step = networks.flow, Step(networks.flow.estimator, compact=False, portable=False)
    executor = BucketExecutor(step, step_signature(flow, networks.layout), torch.device("cpu"), 50)
    velocity = make_kernels(networks, executor).velocity

    def task(stop, state):
        return FlowTask(range(200), stop, torch.ones(20, 80), torch.ones(192), state, keep=True)

    [(_, saved)] = run(flow, [task(50, FlowState())])
    tasks = [task(75, saved), task(9, FlowState()), task(90, saved)]
    assert executor.bind((6, 80, 100)).sizes == (8, 100, 256)
    for tensor in executor.bind((16, 100, 512)).tensors.values():
        tensor.fill_(torch.nan if tensor.is_floating_point() else 7)  # as a failed request may leave them
    for (mel, state), (expected, eager_state) in zip(
        run(flow, tasks, velocity=velocity), run(flow, tasks), strict=True
    ):
        assert snr(mel, expected) > 90
        assert snr(state.blocks[-1], eager_state.blocks[-1]) > 90
    assert executor.bind((2, 50, 5000)) is None


def test_the_parity_probe_notices_a_back_end_that_ignores_the_chunk_mask(tts):
    kernels = make_kernels(tts._engine.backend.networks)

    def unmasked(features, step, history):
        history.chunk = None
        return kernels.velocity(features, step, history)

    with pytest.raises(EngineError, match="its flow agrees"):
        require_parity(probe(replace(kernels, velocity=unmasked)), probe(kernels), 60)


@pytest.mark.slow
def test_torch_compile(small_model, tmp_path):
    with CosyVoice2(small_model, device="cpu", flow_backend="torch", torch_compile=True) as tts:
        assert tts._engine.backend.name == "torch, compiled"
        check_case(tts, tmp_path, "stream")


def test_int8_stays_close(small_model, tts):
    with CosyVoice2(small_model, device="cpu", quantize="int8") as quantized:
        assert 30 < snr(mel_of(quantized), mel_of(tts)) < 70
        assert generate(quantized, TEXT).tokens[:3] == generate(tts, TEXT).tokens[:3]


def test_fewer_solver_steps_cost_accuracy(small_model, tts):
    errors = []
    for steps in (2, 6):
        with CosyVoice2(small_model, device="cpu", flow_steps=steps) as quick:
            errors.append(snr(mel_of(quick), mel_of(tts)))
    assert errors[0] < errors[1] < 60

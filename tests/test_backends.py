from functools import partial

import onnx
import pytest
import torch

from cosyvoice import CosyVoice2, EngineError
from cosyvoice.api import synthesizer as facade
from cosyvoice.backends import choice as backends
from cosyvoice.backends.choice import probe, require_parity
from cosyvoice.backends.pytorch import BucketExecutor, DirectExecutor
from cosyvoice.engine.options import Options
from cosyvoice.models.base import ChunkTask, StreamState
from tests.conftest import DATA
from tests.support.conformance import CASES, check_case
from tests.support.lm import generate
from tests.support.signals import snr
from tests.support.speech import TEXT
from tests.test_flow import contents, run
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
        assert half._engine.parts.blocks.cache._kv["estimator"].dtype == torch.float16
        assert 45 < snr(mel_of(half), mel_of(tts)) < 80
        assert half.speak("Hi.").duration > 0
    if backend == "onnx":
        check_operators(exported)
        for graph in (onnx.load(path).graph for path in exported):
            types = {value.name: value.type.tensor_type.elem_type for value in graph.value_info}
            sensitive = [node for node in graph.node if node.op_type in ("LayerNormalization", "Sin")]
            assert {types[node.output[0]] for node in sensitive} == {onnx.TensorProto.FLOAT}


def test_buckets_pad_and_share_buffers_without_changing_the_result(tts):
    model = tts._engine.parts.token2wav
    graph, cache = model.estimator_graph, model.new_cache(4)
    executor = BucketExecutor(graph.function(portable=False), graph, torch.device("cpu"))

    def task(stop, pages, cached):
        return ChunkTask(
            range(200), torch.ones(20, 80), torch.ones(192), StreamState(), 25 * cached, stop, pages, cached
        )

    run(model, cache, [task(50, (1, 2), 0)])
    tasks = [task(75, (1, 2, 3), 2), task(9, (), 0), task(90, (1, 2, 4), 2)]
    assert executor.bind((6, 80, 100)).sizes == (8, 100, 256)
    for tensor in executor.bind((16, 100, 512)).tensors.values():
        tensor.fill_(torch.nan if tensor.is_floating_point() else 7)  # as a failed request may leave them
    mels, written = run(model, cache, tasks, velocity=partial(graph.velocity, executor)), contents(cache, [3, 4])
    for mel, expected in zip(mels, run(model, cache, tasks), strict=True):
        assert snr(mel, expected) > 90
    assert snr(written, contents(cache, [3, 4])) > 90
    assert executor.bind((2, 50, 5000)) is None


def test_the_parity_probe_notices_a_back_end_that_ignores_the_chunk_mask(tts):
    model = tts._engine.parts.token2wav
    step = model.estimator_graph.function(portable=False)

    def executors(function):
        return {"estimator": DirectExecutor(function, model.estimator_graph, torch.device("cpu"))}

    assert require_parity(probe(model, executors(step)), probe(model, {}), 60) > 90
    with pytest.raises(EngineError, match="its flow agrees"):
        unmasked = executors(lambda *inputs: step(*inputs[:-1], inputs[-1] + 1000))
        require_parity(probe(model, unmasked), probe(model, {}), 60)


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

from random import Random

import onnx
import pytest
import torch

from cosyvoice import CosyVoice2, CosyVoiceWarning, EngineError
from cosyvoice.api import loaded_model as facade
from cosyvoice.engine.options import Options
from cosyvoice.models.base import Runtime
from cosyvoice.models.common.buckets import flow_batches, usual_shapes
from cosyvoice.models.common.paged_cache import PageSpan
from cosyvoice.models.registry import open_model
from cosyvoice.runners import choice as backends
from cosyvoice.runners.cuda_graphs import CudaGraphs
from cosyvoice.runners.parity import LEAST_EFFECT_DB, agreement_db, probe, require_parity
from cosyvoice.runners.tensors import FunctionExecutor, input_ports
from tests.conftest import DATA
from tests.support.conformance import CASES, check_case, check_cases_at_once
from tests.support.lm import generate
from tests.support.signals import snr
from tests.support.speech import CPU, PADDED, TEXT, as_on_a_gpu, rewrite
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


@pytest.mark.parametrize(
    "compact", [pytest.param(True, marks=pytest.mark.slow), pytest.param(False, marks=pytest.mark.exhaustive)]
)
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


def test_padded_batches_in_the_buffers_of_graphs_match_the_reference(small_model, tmp_path, monkeypatch):
    as_on_a_gpu(monkeypatch)
    with CosyVoice2(small_model, device="cpu", compact_state=True) as tts:
        assert tts._engine.backend.name == "torch, CUDA graphs"
        check_cases_at_once(tts, tmp_path, ["stream", "stream_vc", "stream_sft", "speed"])


def test_any_batch_runs_in_shapes_that_were_warmed_up_and_a_long_past_holds_up_no_other():
    random, usual = Random(0), usual_shapes(25, 64)
    for _ in range(200):
        spans = [
            PageSpan((), random.randrange(41), random.choice([9, 25, 25, 25, 100]))
            for _ in range(random.randint(1, 64))
        ]
        groups = list(flow_batches(spans, 25, True, 64))
        assert sorted(index for own, _ in groups for index in own) == list(range(len(spans)))
        for own, shape in groups:
            assert shape in usual and len(own) <= shape.requests
            assert all(spans[i].cached <= shape.past_pages and spans[i].tokens <= shape.tokens for i in own)
    shapes = [shape for _, shape in flow_batches([PageSpan((), 299, 25), *[PageSpan((), 3, 25)] * 63], 25, True, 64)]
    assert [(shape.requests, shape.past_pages) for shape in shapes] == [(4, 384), (64, 8)]


def changing(port, change):
    """A fault of the estimator's graph."""
    return lambda inputs: inputs | {port: change(inputs[port])}


def in_large_batches(fault):
    return lambda inputs: fault(inputs) if len(inputs["features"]) > 4 else inputs


FAULTS = {
    "ignores the chunk mask": changing("chunk_ends", lambda ends: ends + 1000),
    "does not see its cache": changing("past_lengths", torch.zeros_like),
    "reads zeros for its cache": changing("past_kv", torch.zeros_like),
    "forgets the convolutions' state": changing("conv_state", torch.zeros_like),
    "attends to padding": changing("lengths", lambda lengths: lengths + 1000),
    "fails in the largest graph alone": in_large_batches(changing("past_kv", torch.zeros_like)),
}


@pytest.mark.parametrize("model", ["demo", "small_model", "small3_model"])
def test_the_check_at_load_passes_float16_and_fails_each_fault(request, model):
    family = open_model(model if model == "demo" else request.getfixturevalue(model))
    token2wav = family.token2wav(10, family.compact_on_gpu)
    expected, (graph, _) = probe(token2wav, CPU), token2wav.graphs
    for one in token2wav.graphs:
        one.cast(torch.float16)
    step, names = graph.function(portable=True), list(input_ports(graph, graph.smallest))

    def checked(fault):
        executor = FunctionExecutor(
            lambda *inputs: step(**fault(dict(zip(names, inputs, strict=True)))), graph, CPU.device
        )
        return graph.probe(Runtime(CPU.device, {graph.name: executor}, max_chunks=4))

    require_parity(probe(token2wav, PADDED), expected, 25 + 10)
    sound = checked(lambda inputs: inputs)
    assert all(
        agreement_db(sound.effects[name], wanted) > LEAST_EFFECT_DB + 10 for name, wanted in expected.effects.items()
    )
    expected = expected._replace(results={name: expected.results[name] for name in sound.results})
    for name, fault in FAULTS.items():
        with pytest.raises(EngineError, match="agrees with float32"):
            require_parity(checked(fault), expected, 25)
            pytest.fail(f"passed, though it {name}")


def test_a_fast_path_that_fails_gives_way_to_a_plainer_one(small_model, tmp_path, monkeypatch):
    as_on_a_gpu(monkeypatch)
    monkeypatch.setattr(CudaGraphs, "capture", lambda graphs, run: (lambda stale: lambda: stale)(run()))
    with pytest.warns(CosyVoiceWarning) as caught:
        tts = CosyVoice2(small_model, device="cpu", flow_backend="torch")
    with tts:
        assert ["Falling back" in str(caught[0].message), "without CUDA graphs" in str(caught[1].message)] == [True] * 2
        assert "CUDA graphs" not in tts._engine.backend.name + tts.status().lm
        check_case(tts, tmp_path, "stream_sft")


def test_eager_captures_nothing(small_model, monkeypatch):
    as_on_a_gpu(monkeypatch)
    with CosyVoice2(small_model, device="cpu", flow_backend="eager") as tts:
        assert tts._engine.backend.name == "torch"


@pytest.mark.parametrize(("scale", "dtype"), [(1, "float16"), (1e6, "float32")])
def test_auto_takes_float16_only_if_it_passes_on_these_weights(model_copy, monkeypatch, recwarn, scale, dtype):
    name = "decoder.estimator.final_block.block.0.weight"  # a norm follows it, so only float16 minds the scale
    rewrite(model_copy / "flow.pt", lambda state: state | {name: state[name] * scale})
    monkeypatch.setattr(facade, "Options", lambda **fields: Options(**fields | {"fp16": None}))
    with CosyVoice2(model_copy, device="cpu", fp16="auto") as tts:
        assert dtype in tts.status().backend
    assert any("Falling back to float32" in str(one.message) for one in recwarn) == (dtype == "float32")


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

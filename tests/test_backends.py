import threading
from random import Random
from types import SimpleNamespace

import onnx
import pytest
import torch

from cosyvoice import CosyVoice2, CosyVoiceWarning, EngineError, runners
from cosyvoice.models.cache import PageSpan
from cosyvoice.models.layers import cast_matmuls
from cosyvoice.models.ops import Ops
from cosyvoice.models.registry import open_folder, open_model
from cosyvoice.runners import export
from cosyvoice.runners.check import (
    LEAST_EFFECT_DB,
    agreement_db,
    expected_of_lm,
    probe,
    probe_flow,
    probe_lm,
    require_parity,
)
from cosyvoice.runners.cuda_graphs import CudaGraphs, flow_batches, usual_shapes
from cosyvoice.runners.torch_lm import LmRunner
from cosyvoice.runners.torch_runner import Runner
from tests.conftest import DATA
from tests.support.conformance import CASES, check_case, check_cases_at_once
from tests.support.lm import generate
from tests.support.signals import snr
from tests.support.speech import TEXT, as_on_a_gpu, rewrite, wait_until, with_options
from tools.mel_error import mel_of

pytestmark = pytest.mark.filterwarnings("ignore:The transcript is too short")


@pytest.fixture
def exported(monkeypatch):
    """The ONNX files that get opened."""
    paths, executor = [], export.OnnxExecutor
    monkeypatch.setattr(export, "OnnxExecutor", lambda path, *rest: paths.append(path) or executor(path, *rest))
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
    with_options(monkeypatch, fp16=True)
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
        assert tts._engine.flow.name == "torch, CUDA graphs"
        check_cases_at_once(tts, tmp_path, ["stream", "stream_vc", "stream_sft", "speed"])


def test_any_batch_of_streams_runs_in_shapes_that_were_warmed_up_and_a_long_past_holds_up_no_other():
    random, usual = Random(0), usual_shapes(25, 64)
    for _ in range(200):
        spans = [PageSpan((), random.randrange(25), random.choice([9, 25, 25])) for _ in range(random.randint(1, 64))]
        spans += [PageSpan((), 0, 25 * random.randint(2, 8))]  # a voice
        groups = list(flow_batches(spans, 25, True, 64))
        assert sorted(index for own, _ in groups for index in own) == list(range(len(spans)))
        for own, shape in groups:
            assert shape in usual and len(own) <= shape.requests
            assert all(spans[i].cached <= shape.past_pages and spans[i].tokens <= shape.tokens for i in own)
    shapes = [shape for _, shape in flow_batches([PageSpan((), 299, 25), *[PageSpan((), 3, 25)] * 63], 25, True, 64)]
    assert [(shape.requests, shape.past_pages) for shape in shapes] == [(8, 320), (56, 8)]


def changing(port, change):
    """A fault of the estimator's graph."""
    return lambda inputs: inputs | {port: change(inputs[port])}


def in_large_batches(fault):
    return lambda inputs: fault(inputs) if len(inputs["features"]) > 4 else inputs


FAULTS = {
    "ignores the chunk mask": changing("chunk_ends", lambda ends: ends + 1000),
    "does not see its cache": changing("past_lengths", torch.zeros_like),
    "reads zeros for its cache": changing("past_kv", torch.zeros_like),
    "forgets the convolutions' state": changing("saved", torch.zeros_like),
    "attends to padding": changing("lengths", lambda lengths: lengths + 1000),
    "gives every row the first one's time": changing("time", lambda time: time[:1]),
    "fails in the largest graph alone": in_large_batches(changing("past_kv", torch.zeros_like)),
}


@pytest.mark.parametrize("model", ["demo", "small_model", "small3_model"])
def test_the_check_at_load_passes_float16_and_fails_each_fault(request, model):
    family = open_model(model if model == "demo" else request.getfixturevalue(model))
    model = family.token2wav(10, family.compact_is_cheap)
    expected = probe(Runner(model))
    model.cast(torch.float16)
    require_parity(probe(Runner(model, max_chunks=2)), expected, 25 + 10)
    cast_matmuls(model.flow.encoder, torch.float32)  # it has passed, and is slow in 16 bits on a CPU
    graph = export.EstimatorGraph(model)

    def checked(fault):
        def bind(sizes):
            tensors = {name: port.empty(torch.device("cpu")) for name, port in graph.ports(sizes).items()}
            inputs = {name: tensors[name] for name in graph.inputs(sizes)}
            return export.Call(tensors, lambda: tensors.update(zip(graph.outputs, graph(**fault(inputs)), strict=True)))

        executors = {"estimator": SimpleNamespace(bind=bind), "vocoder": SimpleNamespace(bind=lambda sizes: None)}
        return probe_flow(export.ExportedRunner(model, executors, Ops(), 4, None))

    sound = checked(lambda inputs: inputs)
    assert all(
        agreement_db(sound.effects[name], wanted) > LEAST_EFFECT_DB + 10 for name, wanted in expected.effects.items()
    )
    expected = expected._replace(results={name: expected.results[name] for name in sound.results})
    for name, fault in FAULTS.items():
        with pytest.raises(EngineError, match="agrees with float32"):
            require_parity(checked(fault), expected, 25)
            pytest.fail(f"passed, though it {name}")


class ForgetsItsPrompt(Ops):
    def lm_attention(self, qkv, layer, cache):
        if qkv.shape[1] == 1:
            cache.kv[layer] = 0
        return super().lm_attention(qkv, layer, cache)


class DrawsGreedily(Ops):
    def sample(self, logits, windows, plans, config, end):
        return logits[:, :end].argmax(dim=1)


class KeepsNoNewTokens(Ops):
    def lm_attention(self, qkv, layer, cache):
        before, attended = cache.kv[layer].clone(), super().lm_attention(qkv, layer, cache)
        if qkv.shape[1] == 1:
            cache.kv[layer] = before.nan_to_num()
        return attended


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_the_lms_check_passes_16_bits_and_fails_each_fault(endless_model, dtype):
    family = open_folder(endless_model)
    runner, expected = LmRunner(family, torch.device("cpu"), dtype, 16), expected_of_lm(family)

    def check(ops):
        runner.use(ops, CudaGraphs(runner.device))
        return require_parity(probe_lm(runner), expected, 15)

    assert check(Ops()) > 15 + 10
    for ops, reason in [
        (ForgetsItsPrompt(), "cache|follow"),
        (DrawsGreedily(), "sampler"),
        (KeepsNoNewTokens(), "follow"),
    ]:
        with pytest.raises(EngineError, match=reason):
            check(ops)


@pytest.mark.parametrize("is_terminal", [True, False])
def test_a_long_step_of_a_load_says_what_it_is_on_a_terminal_alone(monkeypatch, capsys, is_terminal):
    monkeypatch.setattr("sys.stderr.isatty", lambda: is_terminal)
    with runners.announced("Quick work"):
        pass
    monkeypatch.setattr(runners, "_QUIET_SECONDS", 0)
    with runners.announced("Slow work"):
        wait_until(lambda: not any(isinstance(one, threading.Timer) for one in threading.enumerate()))
    assert capsys.readouterr().err == "cosyvoice: Slow work...\n" * is_terminal


def test_a_fast_path_that_fails_gives_way_to_a_plainer_one(small_model, tmp_path, monkeypatch):
    as_on_a_gpu(monkeypatch)
    monkeypatch.setattr(CudaGraphs, "capture", lambda graphs, run: (lambda stale: lambda: stale)(run()))
    with pytest.warns(CosyVoiceWarning) as caught:
        tts = CosyVoice2(small_model, device="cpu", flow_backend="torch")
    with tts:
        assert [str(one.message).rpartition("Falling back to ")[2] for one in caught] == ["torch.", "PyTorch."]
        assert "CUDA graphs" not in tts._engine.flow.name + tts.status().lm
        check_case(tts, tmp_path, "stream_sft")


def test_eager_captures_nothing(small_model, monkeypatch):
    as_on_a_gpu(monkeypatch)
    with CosyVoice2(small_model, device="cpu", flow_backend="eager") as tts:
        assert tts._engine.flow.name == "torch"


@pytest.mark.parametrize(("scale", "dtype"), [(1, "float16"), (1e6, "float32")])
def test_auto_takes_float16_only_if_it_passes_on_these_weights(model_copy, monkeypatch, recwarn, scale, dtype):
    name = "decoder.estimator.final_block.block.0.weight"  # a norm follows it, so only float16 minds the scale
    rewrite(model_copy / "flow.pt", lambda state: state | {name: state[name] * scale})
    with_options(monkeypatch, fp16=None)
    with CosyVoice2(model_copy, device="cpu") as tts:
        assert dtype in tts.status().backend and tts.fp16 == (dtype == "float16")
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

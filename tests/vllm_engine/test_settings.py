import json
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from cosyvoice import CosyVoice2, EngineError, ModelError
from cosyvoice.checkpoint.derived import DerivedFiles
from cosyvoice.llm.vllm.settings import VllmSettings, untested_version
from cosyvoice.runners.device import choose_lm_dtype
from tests.support.speech import rewrite

CPU, GPU = torch.device("cpu"), torch.device("cuda", 1)


@pytest.fixture
def published(family):
    sizes = {"width": 896, "layers": 24, "heads": 14, "kv_heads": 2, "mlp_width": 4864, "text_vocab": 151936}
    return SimpleNamespace(lm=replace(family.lm, backbone=replace(family.lm.backbone, **sizes)))


def fit_card(monkeypatch, gigabytes=80, capability=(9, 0)):
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(total_memory=gigabytes * 1e9))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)


@pytest.mark.parametrize("card_gb", [6, 12, 80])
def test_the_gpu_share_covers_weights_cache_and_headroom(published, monkeypatch, card_gb):
    fit_card(monkeypatch, card_gb)
    arguments = VllmSettings(published, GPU, torch.bfloat16, 32).arguments("0.32.0")
    cache = 32 * 2048 * 12288  # bytes a token: 24 layers x (key, value) x 128 x 2
    assert arguments["kv_cache_memory_bytes"] == cache
    assert arguments["gpu_memory_utilization"] * card_gb * 1e9 == pytest.approx(1.012e9 + cache + 2**30, rel=0.002)
    assert (arguments["dtype"], arguments["device_ids"], arguments["enable_prefix_caching"]) == ("bfloat16", [1], True)
    assert "enforce_eager" not in arguments
    assert arguments["max_cudagraph_capture_size"] >= arguments["long_prefill_token_threshold"] + 32

    smaller = VllmSettings(published, GPU, torch.bfloat16, 32, overrides={"max_num_seqs": 8}).arguments("0.32.0")
    assert smaller["kv_cache_memory_bytes"] == cache / 4
    assert smaller["gpu_memory_utilization"] < arguments["gpu_memory_utilization"]
    assert VllmSettings(published, GPU, torch.float16, 32, 0.5).arguments("0.32.0")["gpu_memory_utilization"] == 0.5


@pytest.mark.parametrize(
    ("capability", "dtype", "overrides", "backend"),
    [
        ((10, 0), torch.bfloat16, {}, "FLASH_ATTN"),
        ((10, 3), torch.float32, {}, "TRITON_ATTN"),
        ((10, 0), torch.bfloat16, {"attention_backend": "FLASHINFER"}, "FLASHINFER"),
        ((10, 0), torch.bfloat16, {"attention_config": {"backend": "FLASHINFER"}}, None),  # vLLM refuses both at once
        ((9, 0), torch.bfloat16, {}, None),
        ((12, 0), torch.bfloat16, {}, None),
    ],
)
def test_no_card_gets_attention_that_needs_nvcc(published, monkeypatch, capability, dtype, overrides, backend):
    fit_card(monkeypatch, capability=capability)
    arguments = VllmSettings(published, GPU, dtype, 32, overrides=overrides).arguments("0.32.0")
    assert arguments.get("attention_backend") == backend


@pytest.mark.parametrize(
    ("version", "overrides", "expected"),
    [
        ("0.33.0", {}, [512, None]),
        ("0.34.0", {}, [None, {"max_prefill_cudagraph_capture_tokens": 512}]),
        ("0.36.0", {"max_cudagraph_capture_size": 64}, [64, None]),
    ],
)
def test_prompts_get_graphs_by_the_option_of_that_version(published, monkeypatch, version, overrides, expected):
    fit_card(monkeypatch)
    arguments = VllmSettings(published, GPU, torch.bfloat16, 32, overrides=overrides).arguments(version)
    assert [arguments.get(name) for name in ("max_cudagraph_capture_size", "compilation_config")] == expected


def test_the_folder_that_vllm_starts_from_is_always_the_same(family, tmp_path):
    first, second = (VllmSettings(family, CPU, torch.float32, 1).model_folder(DerivedFiles(tmp_path)) for _ in range(2))
    assert first == second
    assert json.loads((first / "config.json").read_text())["cosyvoice_folder"] == str(family.folder.path)


def test_cpu_defaults_and_overrides(family):
    settings = VllmSettings(family, CPU, choose_lm_dtype(None, CPU), 1)
    arguments = settings.arguments("0.32.0")
    assert (arguments["dtype"], arguments["enforce_eager"]) == ("float32", True)
    assert arguments["kv_cache_memory_bytes"] >= 8192 * 2 * 2 * 64 * 4
    assert replace(settings, overrides={"enforce_eager": False}).arguments("0.32.0")["enforce_eager"] is False
    assert settings.environment().items() >= {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"}.items()


@pytest.mark.parametrize(("capability", "dtype"), [((7, 5), torch.float32), ((8, 0), torch.bfloat16)])
def test_the_lm_type_follows_the_card(monkeypatch, capability, dtype):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    assert (choose_lm_dtype(None, GPU), choose_lm_dtype("float32", GPU)) == (dtype, torch.float32)


def test_untested_versions():
    versions = ("0.31.9", "0.32.0", "0.36.2+cu130", "0.37.0rc1", "dev")
    assert list(filter(untested_version, versions)) == ["0.31.9", "0.37.0rc1", "dev"]


def test_a_plugin_list_that_omits_us(small_model, monkeypatch):
    monkeypatch.setenv("VLLM_PLUGINS", "other,cosyvoice_old")
    with pytest.raises(EngineError, match="VLLM_PLUGINS"):
        CosyVoice2(small_model, use_vllm=True)


@pytest.mark.parametrize("installed", [[], [SimpleNamespace(name="cosyvoice", module="cosyvoice.moved_since")]])
def test_a_missing_or_outdated_entry_point(small_model, monkeypatch, installed):
    monkeypatch.setattr("importlib.metadata.entry_points", lambda group: installed)
    with pytest.raises(EngineError, match="entry point"):
        CosyVoice2(small_model, use_vllm=True)


def test_bad_weights_are_named_before_vllm_starts(model_copy):
    rewrite(model_copy / "llm.pt", lambda state: state | {"llm_decoder.bias": torch.zeros(3)})
    with pytest.raises(ModelError, match=r"llm\.pt has `llm_decoder\.bias`"):
        CosyVoice2(model_copy, use_vllm=True)

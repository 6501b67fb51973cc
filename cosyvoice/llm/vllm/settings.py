"""What vLLM is started with: its config.json, arguments and environment."""

import importlib.metadata
import importlib.util
import json
import logging
import os
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from cosyvoice._files import atomic_path
from cosyvoice.checkpoint.derived import DerivedFiles
from cosyvoice.errors import EngineError
from cosyvoice.llm.vllm import ARCHITECTURE, register
from cosyvoice.models.base import CONTEXT_LENGTH, Family, LmSpec
from cosyvoice.runners.torch_lm import PREFILL_TOKENS, TOKENS_PER_SLOT

_OLDEST, _NEWEST = (0, 32), (0, 36)
SUPPORTED = f"0.{_OLDEST[1]} to 0.{_NEWEST[1]}"
PLUGIN_NAME = "cosyvoice"
_GRAPH_OPTIONS = {"compilation_config", "cudagraph_capture_sizes", "max_cudagraph_capture_size"}
_GPU_HEADROOM = 1 << 30  # activations, CUDA graphs and the sampler


@dataclass(frozen=True)
class VllmSettings:
    family: Family
    device: torch.device
    dtype: torch.dtype
    max_batch: int
    gpu_memory_utilization: float | None = None
    overrides: Mapping[str, Any] = field(default_factory=dict)

    @property
    def batch(self) -> int:
        return self.overrides.get("max_num_seqs", self.max_batch)

    def model_config(self) -> dict[str, Any]:
        """A config.json of our own: the folder's names Qwen's end ids, which lie outside the speech head."""
        config = self.family.lm.backbone
        return {
            "architectures": [ARCHITECTURE],
            "model_type": "qwen2",
            "cosyvoice_folder": str(self.family.folder.path),
            "cosyvoice_lm_file": self.family.folder.lm.name,
            "vocab_size": self.family.lm.vocab_size,
            "hidden_size": config.width,
            "intermediate_size": config.mlp_width,
            "num_hidden_layers": config.layers,
            "num_attention_heads": config.heads,
            "num_key_value_heads": config.kv_heads,
            "max_position_embeddings": CONTEXT_LENGTH,
            "rms_norm_eps": config.norm_eps,
            "rope_theta": config.rope_theta,
            "tie_word_embeddings": False,
            "bos_token_id": None,
            "eos_token_id": None,
        }

    def model_folder(self, derived: DerivedFiles) -> Path:
        """One that holds that file. Its path is part of the key of vLLM's compile cache, so it must not change."""
        config = json.dumps(self.model_config())
        folder = derived.get("vllm-config", [config], Path.touch).with_suffix("")
        folder.mkdir(exist_ok=True)
        with atomic_path(folder / "config.json") as scratch:
            scratch.write_text(config)
        return folder

    def arguments(self, version: str) -> dict[str, Any]:
        """For that version of vLLM."""
        config = self.family.lm.backbone
        tokens = max(self.batch * TOKENS_PER_SLOT, 2 * CONTEXT_LENGTH)
        needed = tokens * config.layers * 2 * config.kv_heads * config.head_size * self.dtype.itemsize
        cache_bytes = self.overrides.get("kv_cache_memory_bytes") or needed
        arguments = {
            "dtype": str(self.dtype).removeprefix("torch."),
            "skip_tokenizer_init": True,
            "generation_config": "vllm",
            "logits_processors": ["cosyvoice.llm.vllm.model:SpeechSampler"],
            "max_model_len": CONTEXT_LENGTH,
            "max_num_seqs": self.batch,
            "enable_prefix_caching": True,
            "scheduling_policy": "priority",
            "enable_chunked_prefill": True,
            "long_prefill_token_threshold": PREFILL_TOKENS,
            "kv_cache_memory_bytes": cache_bytes,
            "disable_log_stats": True,
        }
        if self.device.type == "cuda":
            # vLLM refuses to start unless this share of the card is free, whatever the cache's size.
            footprint = _parameters(self.family.lm) * self.dtype.itemsize + cache_bytes + _GPU_HEADROOM
            share = footprint / torch.cuda.get_device_properties(self.device).total_memory
            arguments["gpu_memory_utilization"] = self.gpu_memory_utilization or min(share, 0.95)
            if not (self.overrides.get("enforce_eager") or self.overrides.keys() & _GRAPH_OPTIONS):
                arguments |= _graphs_for_prompts(version)
            if torch.cuda.get_device_capability(self.device)[0] == 10 and "attention_config" not in self.overrides:
                # What vLLM takes on other cards. On these it takes FlashInfer, which compiles its kernels with nvcc.
                arguments["attention_backend"] = "TRITON_ATTN" if self.dtype == torch.float32 else "FLASH_ATTN"
            if self.device.index:
                arguments["device_ids"] = [self.device.index]
        else:
            # Small blocks let the prefix cache serve more of each resubmitted prompt.
            arguments |= {"enforce_eager": True, "block_size": 32}
        return arguments | dict(self.overrides)

    def environment(self) -> dict[str, str]:
        """Defaults only: a variable that the caller has set wins."""
        verbose = logging.getLogger("cosyvoice").isEnabledFor(logging.DEBUG)
        variables = {
            "VLLM_NO_USAGE_STATS": "1",
            "VLLM_USE_FLASHINFER_SAMPLER": "0",  # its warm-up would compile a sampler that we never use
            "RAY_USAGE_STATS_ENABLED": "0",
            "VLLM_WORKER_MULTIPROC_METHOD": "spawn",
            "VLLM_LOGGING_LEVEL": "INFO" if verbose else "ERROR",
            "VLLM_LOGGING_STREAM": "ext://sys.stderr",
        }
        if self.overrides.get("distributed_executor_backend") != "ray":
            # Without an address, vLLM finds one by opening a socket towards a public DNS server.
            variables |= {"VLLM_HOST_IP": "127.0.0.1", "VLLM_LOOPBACK_IP": "127.0.0.1"}
            variables["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
        if self.device.type != "cuda":
            variables |= {
                "VLLM_CPU_OMP_THREADS_BIND": "nobind",
                "OMP_NUM_THREADS": str(
                    max(torch.get_num_threads() // self.overrides.get("tensor_parallel_size", 1), 1)
                ),
            }
            if self.overrides.get("tensor_parallel_size", 1) == 1:
                variables["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # the model runs in the engine's own process
            if self.overrides.get("enforce_eager", True):
                variables["TORCH_COMPILE_DISABLE"] = "1"  # else the first log-probability calls a C++ compiler
        return variables


def _graphs_for_prompts(version: str) -> dict[str, Any]:
    """By default, prompts get no CUDA graph."""
    if _release(version) < (0, 34):
        return {"max_cudagraph_capture_size": 2 * PREFILL_TOKENS}
    return {"compilation_config": {"max_prefill_cudagraph_capture_tokens": 2 * PREFILL_TOKENS}}


def _parameters(spec: LmSpec) -> int:
    config = spec.backbone
    layer = 2 * config.width + 2 * config.kv_heads * config.head_size + 3 * config.mlp_width
    return config.width * (config.layers * layer + spec.vocab_size + spec.outputs)


def require_vllm() -> None:
    """Raise unless vLLM is installed and will load our model."""
    if importlib.util.find_spec("vllm") is None:
        raise EngineError(
            "use_vllm=True needs vLLM, which is not installed. "
            f"Install this package's extra (`pip install '.[vllm]'`), or a vLLM from {SUPPORTED}."
        )
    installed = importlib.metadata.entry_points(group="vllm.general_plugins")
    if not any(entry.name == PLUGIN_NAME and entry.module == register.__module__ for entry in installed):
        raise EngineError(
            "vLLM finds our model through a `vllm.general_plugins` entry point, which is missing or out of date. "
            "Install cosyvoice-engine with pip again; having it on PYTHONPATH is not enough."
        )
    allowed = os.environ.get("VLLM_PLUGINS")
    if allowed is not None and PLUGIN_NAME not in allowed.split(","):
        raise EngineError(f"VLLM_PLUGINS={allowed!r} keeps vLLM from loading our model. Add `{PLUGIN_NAME}` to it.")


def untested_version(version: str) -> str | None:
    """What to tell the user, if it is one."""
    is_tested = _OLDEST <= _release(version) <= _NEWEST
    return None if is_tested else f"vLLM {version} is untested; {SUPPORTED} are supported."


def _release(version: str) -> tuple[int, ...]:
    return tuple(int(part) for part in version.split(".")[:2] if part.isdigit())

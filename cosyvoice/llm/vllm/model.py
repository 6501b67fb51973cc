"""The LM as vLLM's workers run it: the model and its sampler.

It is built from vLLM's layers because vLLM has no Qwen2 module of its own from 0.35 on.
"""

import math
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from vllm.compilation.decorators import support_torch_compile
from vllm.config import VllmConfig
from vllm.model_executor.layers.activation import SiluAndMul
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.layers.linear import MergedColumnParallelLinear, QKVParallelLinear, RowParallelLinear
from vllm.model_executor.layers.logits_processor import LogitsProcessor
from vllm.model_executor.layers.rotary_embedding import get_rope
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead, VocabParallelEmbedding
from vllm.v1.worker.gpu.sample.logits_processor import LogitsProcessor as SlotInterface

from cosyvoice.checkpoint.weights import WeightFile, Weights
from cosyvoice.models.base import CONTEXT_LENGTH, Family, LmSpec, Qwen2Config
from cosyvoice.models.qwen2 import BACKBONE
from cosyvoice.models.registry import open_folder
from cosyvoice.models.sampling import NOTHING, PLAN_COLUMNS, SamplingParams, sample, sample_rows

try:
    from vllm.v1.sample.logits_processor import LogitsProcessor as RowInterface
    from vllm.v1.sample.logits_processor.builtin import process_dict_updates
except ImportError:
    RowInterface = type("RowInterface", (), {})

# A parameter's name, its stored tensor, and which part of a fused parameter that is.
_Assignment = tuple[str, Tensor, str | int | None]


def _model_family(vllm_config: VllmConfig) -> Family:
    config = vllm_config.model_config.hf_config
    return open_folder(Path(config.cosyvoice_folder), config.cosyvoice_lm_file)


class _Layer(nn.Module):
    def __init__(self, vllm_config: VllmConfig, config: Qwen2Config, prefix: str) -> None:
        super().__init__()
        width, size = config.width, config.head_size

        def named(name: str) -> dict[str, Any]:
            return {"prefix": f"{prefix}.{name}", "quant_config": vllm_config.quant_config}

        self.attention_norm = RMSNorm(width, config.norm_eps)
        self.qkv = QKVParallelLinear(width, size, config.heads, config.kv_heads, bias=True, **named("qkv"))
        heads, kv_heads = self.qkv.num_heads, self.qkv.num_kv_heads  # this worker's share
        self.widths = [heads * size, kv_heads * size, kv_heads * size]
        self.rotate = get_rope(size, CONTEXT_LENGTH, rope_parameters={"rope_theta": config.rope_theta})
        self.attention = Attention(
            heads, size, size**-0.5, num_kv_heads=kv_heads, cache_config=vllm_config.cache_config, **named("attention")
        )
        self.attention_output = RowParallelLinear(width, width, bias=False, **named("attention_output"))
        self.mlp_norm = RMSNorm(width, config.norm_eps)
        self.expand = MergedColumnParallelLinear(width, [config.mlp_width] * 2, bias=False, **named("expand"))
        self.gate = SiluAndMul()
        self.contract = RowParallelLinear(config.mlp_width, width, bias=False, **named("contract"))

    def forward(self, positions: Tensor, x: Tensor, residual: Tensor | None) -> tuple[Tensor, Tensor]:
        """The true hidden state is `x + residual`; vLLM's norms fuse that sum."""
        x, residual = (self.attention_norm(x), x) if residual is None else self.attention_norm(x, residual)
        query, key, value = self.qkv(x)[0].split(self.widths, dim=-1)
        query, key = self.rotate(positions, query, key)
        x, summed = self.mlp_norm(self.attention_output(self.attention(query, key, value))[0], residual)
        return self.contract(self.gate(self.expand(x)[0]))[0], summed


@support_torch_compile(dynamic_arg_dims={"input_ids": 0, "positions": 0, "inputs_embeds": 0})
class _Backbone(nn.Module):
    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        super().__init__()
        spec = _model_family(vllm_config).lm
        config = spec.backbone
        self.embedding = VocabParallelEmbedding(spec.vocab_size, config.width)
        self.layers = nn.ModuleList(_Layer(vllm_config, config, f"{prefix}.layers.{i}") for i in range(config.layers))
        self.norm = RMSNorm(config.width, config.norm_eps)

    def forward(self, input_ids: Tensor | None, positions: Tensor, inputs_embeds: Tensor | None = None) -> Tensor:
        x = self.embedding(input_ids) if inputs_embeds is None else inputs_embeds
        residual = None
        for layer in self.layers:
            x, residual = layer(positions, x, residual)
        return self.norm(x, residual)[0]


class SpeechLM(nn.Module):
    """Takes ids of the whole merged table, but its logits are only as wide as the speech head."""

    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        super().__init__()
        self.family = _model_family(vllm_config)
        spec = self.family.lm
        self.model = _Backbone(vllm_config=vllm_config, prefix=f"{prefix}.model".lstrip("."))
        self.head = ParallelLMHead(spec.outputs, spec.backbone.width, bias=True)
        self.to_logits = LogitsProcessor(spec.outputs)

    def embed_input_ids(self, input_ids: Tensor) -> Tensor:
        return self.model.embedding(input_ids)

    def forward(
        self,
        input_ids: Tensor | None,
        positions: Tensor,
        intermediate_tensors: object = None,
        inputs_embeds: Tensor | None = None,
    ) -> Tensor:
        return self.model(input_ids, positions, inputs_embeds)

    def compute_logits(self, hidden_states: Tensor) -> Tensor | None:
        return self.to_logits(self.head, hidden_states, self.head.bias)  # vLLM adds no bias unless handed it

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> set[str]:
        """vLLM's lazy `weights` are left unread: its reader neither maps the file nor unwraps fine-tuned ones."""
        return WeightFile(self.family.folder.lm).build(self._load)

    def _load(self, weights: Weights) -> set[str]:
        parameters, loaded = dict(self.named_parameters()), set()
        for name, tensor, part in _assignments(weights, self.family.lm):
            parameter = parameters[name]
            if hasattr(parameter, "weight_loader"):
                parameter.weight_loader(parameter, tensor, *([] if part is None else [part]))
            else:
                parameter.data.copy_(tensor)
            loaded.add(name)
        return loaded


def _assignments(weights: Weights, spec: LmSpec) -> Iterator[_Assignment]:
    config, (head, head_bias) = spec.backbone, spec.head(weights)
    width, mlp_width, kv_width = config.width, config.mlp_width, config.kv_heads * config.head_size
    yield "model.embedding.weight", torch.cat(spec.embedding_tables(weights)), None
    yield "model.norm.weight", (weights / BACKBONE).stored("norm.weight", width), None
    yield "head.weight", head, None
    yield "head.bias", torch.zeros(spec.outputs) if head_bias is None else head_bias, None
    for index in range(config.layers):
        layer, stored = f"model.layers.{index}", (weights / BACKBONE / "layers" / index).stored
        yield f"{layer}.attention_norm.weight", stored("input_layernorm.weight", width), None
        for part, rows in {"q": width, "k": kv_width, "v": kv_width}.items():
            yield f"{layer}.qkv.weight", stored(f"self_attn.{part}_proj.weight", rows, width), part
            yield f"{layer}.qkv.bias", stored(f"self_attn.{part}_proj.bias", rows), part
        yield f"{layer}.attention_output.weight", stored("self_attn.o_proj.weight", width, width), None
        yield f"{layer}.mlp_norm.weight", stored("post_attention_layernorm.weight", width), None
        yield f"{layer}.expand.weight", stored("mlp.gate_proj.weight", mlp_width, width), 0
        yield f"{layer}.expand.weight", stored("mlp.up_proj.weight", mlp_width, width), 1
        yield f"{layer}.contract.weight", stored("mlp.down_proj.weight", width, mlp_width), None


def _params_of(vllm_params: Any) -> SamplingParams | None:
    """None for the requests that vLLM makes itself while warming up."""
    fields = (vllm_params.extra_args or {}).get("sampling")
    return None if fields is None else SamplingParams(**fields)


def _only(tokens: Tensor, like: Tensor) -> Tensor:
    return torch.full_like(like, -math.inf).scatter_(1, tokens[:, None], 0)


class SpeechSampler(RowInterface, SlotInterface):
    """A logits processor that draws the token and leaves it the only one, for greedy decoding.

    vLLM has two incompatible interfaces. Model runner V1 (CPU, 0.32) addresses batch rows and keeps tokens on the host;
    V2 (GPUs, and all from 0.35 on) addresses request slots and keeps them on the device.
    """

    def __init__(self, vllm_config: Any, req_states: Any, is_pin_memory: bool = False) -> None:
        """V1 passes a device where V2 passes `req_states`."""
        config = _model_family(vllm_config).lm
        self._sampling, self._end = config.sampling, config.speech_vocab
        self._rows: dict[int, tuple[SamplingParams, list[int]]] = {}
        if hasattr(req_states, "all_token_ids"):
            slots, device = req_states.max_num_reqs, req_states.device
            self._states = req_states
            self._staged: dict[int, SamplingParams | None] = {}
            self._ours = torch.zeros(slots, dtype=torch.bool, device=device)
            self._plans = torch.zeros(slots, CONTEXT_LENGTH, PLAN_COLUMNS, device=device)
            self._earlier = torch.full((slots, config.sampling.window), NOTHING, device=device)

    def apply(self, logits: Tensor, ctx: Any = None) -> Tensor:
        return self._apply_to_rows(logits) if ctx is None else self._apply_to_slots(logits, ctx)

    # V1

    def is_argmax_invariant(self) -> bool:
        return False

    def update_state(self, batch_update: Any) -> None:
        process_dict_updates(
            self._rows, batch_update, lambda given, _, drawn: (params, drawn) if (params := _params_of(given)) else None
        )

    def _apply_to_rows(self, logits: Tensor) -> Tensor:
        if rows := list(self._rows):
            ours = logits[rows]
            logits[rows] = _only(sample_rows(ours, list(self._rows.values()), self._sampling, self._end), ours)
        return logits

    # V2

    def add_request(self, req_idx: int, sampling_params: Any) -> bool:
        self._staged[req_idx] = _params_of(sampling_params)
        return self._staged[req_idx] is not None

    def apply_staged_writes(self) -> None:
        for slot, params in self._staged.items():
            self._ours[slot].fill_(params is not None)
            if params is not None:
                self._plans[slot, : params.count].copy_(torch.from_numpy(params.plan), non_blocking=True)
                self._earlier[slot].copy_(torch.tensor(params.window([], self._sampling.window)), non_blocking=True)
        self._staged.clear()

    def _apply_to_slots(self, logits: Tensor, ctx: Any) -> Tensor:
        size, slots = self._sampling.window, ctx.expanded_idx_mapping.long()
        prompt_lengths = self._states.prompt_len.gpu[slots].long()
        # Rows of a prompt that is still being read have a negative step; vLLM discards their tokens.
        steps = (ctx.pos + 1 - prompt_lengths).clamp(0, self._plans.shape[1] - 1)
        back = steps[:, None] + torch.arange(-size, 0, device=logits.device)  # below 0: drawn by an earlier request
        history = self._states.all_token_ids.gpu
        own = history[slots[:, None], (prompt_lengths[:, None] + back).clamp(0, history.shape[1] - 1)]
        windows = torch.where(back >= 0, own, self._earlier[slots].gather(1, (back + size).clamp(max=size - 1)))
        tokens = sample(logits, windows, self._plans[slots, steps], self._sampling, self._end)
        return torch.where(self._ours[slots, None], _only(tokens, logits), logits)

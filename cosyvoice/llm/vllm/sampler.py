"""Our sampling inside vLLM: a logits processor that draws the token and leaves it the only one, for greedy decoding.

vLLM has two incompatible interfaces. Model runner V1 (CPU, 0.32) addresses batch rows and keeps tokens on the host;
V2 (GPUs, and all of 0.35) addresses request slots and keeps them on the device.
"""

import math
from typing import Any

import torch
from torch import Tensor
from vllm.v1.worker.gpu.sample.logits_processor import LogitsProcessor as SlotInterface

from cosyvoice.llm.base import CONTEXT_LENGTH
from cosyvoice.llm.vllm.model import model_family
from cosyvoice.models.sampling import NOTHING, PLAN_COLUMNS, SamplingParams, sample, sample_rows

try:
    from vllm.v1.sample.logits_processor import LogitsProcessor as RowInterface
    from vllm.v1.sample.logits_processor.builtin import process_dict_updates
except ImportError:
    RowInterface = type("RowInterface", (), {})


def _params_of(vllm_params: Any) -> SamplingParams | None:
    """None for the requests that vLLM makes itself while warming up."""
    fields = (vllm_params.extra_args or {}).get("sampling")
    return None if fields is None else SamplingParams(**fields)


def _only(tokens: Tensor, like: Tensor) -> Tensor:
    return torch.full_like(like, -math.inf).scatter_(1, tokens[:, None], 0)


class SpeechSampler(RowInterface, SlotInterface):
    def __init__(self, vllm_config: Any, req_states: Any, is_pin_memory: bool = False) -> None:
        """V1 passes a device where V2 passes `req_states`."""
        config = model_family(vllm_config).lm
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
                self._plans[slot, : params.count].copy_(params.plan, non_blocking=True)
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

"""What a layer sees of earlier positions. The past always ends on a chunk boundary, so new frames see all of it."""

import torch
from torch import Tensor
from torch.nn import functional as F

from cosyvoice.models.common.ops import Ops, side_by_side


def chunk_mask(past: int, new: int, chunk: int | None, device: torch.device) -> Tensor | None:
    """[new, past + new], true where visible; None when all is. `chunk` is None in whole mode."""
    if chunk is None or new <= chunk:
        return None
    index = torch.arange(new, device=device) // chunk
    return F.pad(index[None, :] <= index[:, None], (past, 0), value=True)


def chunk_ends(new: int, chunk: int | None, device: torch.device) -> Tensor:
    """For each new frame, the first new frame that it cannot see."""
    size = chunk or new
    return (torch.arange(new, device=device) // size + 1) * size


def batch_mask(past: int, past_lengths: Tensor, lengths: Tensor, ends: Tensor) -> Tensor:
    """[batch, 1, new, past + new] for rows whose saved and new frames are each padded on the right."""
    new = ends.shape[0]
    sees_old = torch.arange(past, device=ends.device) < past_lengths[:, None, None].expand(-1, new, -1)
    sees_new = torch.arange(new, device=ends.device) < torch.minimum(ends, lengths[:, None])[:, :, None]
    return torch.cat([sees_old, sees_new], dim=2)[:, None]


class LayerCache:
    """Serves one forward pass, whose layers call it in their order. This class has no past; subclasses do."""

    ops = Ops()
    dtype = torch.float32  # of what attention remembers, and so of the matmuls
    past = 0

    def __init__(self, mask: Tensor | None, conv_state: Tensor | None = None, kept: Tensor | None = None) -> None:
        """`conv_state` is [rows, positions, all convolutions' channels]. The next is taken after `kept` positions."""
        self._mask = mask
        self._folded_mask: Tensor | None = None
        self._conv_state, self._next_conv_state, self._channel = conv_state, list[Tensor](), 0
        if conv_state is not None and kept is not None:
            self._last_inputs = (kept[:, None] + torch.arange(conv_state.shape[1], device=kept.device))[:, :, None]

    @property
    def mask(self) -> Tensor | None:
        """Broadcasts to [rows, heads, new, past + new]."""
        return self._mask

    def positions(self, x: Tensor) -> Tensor:
        """[rows or 1, new]: where each position of `x` lies, counted from the start of the prompt."""
        return torch.arange(x.shape[1], device=x.device)[None]

    def with_past(self, kv: Tensor) -> Tensor:
        """What attention remembers: [rows, new, width] to [rows, past + new, width]."""
        return kv

    def with_last_inputs(self, x: Tensor, count: int) -> Tensor:
        """A causal convolution's input: [rows, new, channels] to [rows, count + new, channels]."""
        if self._conv_state is None:
            return F.pad(x, (0, 0, count, 0))
        padded = torch.cat([state := self._own_state(x), x], dim=1)
        self._next_conv_state.append(padded.gather(1, self._last_inputs.expand_as(state)))
        return padded

    def taps(self, x: Tensor, kernel: int) -> Tensor:
        """The same as rows for a matmul: [rows, new, kernel * channels]."""
        if self._conv_state is None:
            return side_by_side(self.with_last_inputs(x, kernel - 1), kernel)
        taps, state = self.ops.taps(x, self._own_state(x), self._last_inputs, self.dtype)
        self._next_conv_state.append(state)
        return taps

    def _own_state(self, x: Tensor) -> Tensor:
        assert self._conv_state is not None
        self._channel += x.shape[2]
        return self._conv_state[:, :, self._channel - x.shape[2] : self._channel]

    def next_conv_state(self) -> Tensor:
        return torch.cat(self._next_conv_state, dim=2)

    def self_attention(self, query: Tensor, kv: Tensor, scale: float, large_scores: bool = False) -> Tensor:
        """`attend` to the past and to `kv`, which is remembered."""
        return self.attend(query, self.with_past(kv), scale, large_scores)

    def attend(self, query: Tensor, kv: Tensor, scale: float, large_scores: bool = False) -> Tensor:
        """[rows, new, heads, size] to [rows, new, heads * size]. `large_scores` must be held in float32.

        `kv` is [rows, past + new, keys then values], or one vector of that size that is every head's key and value.
        """
        rows, new, heads, size = query.shape
        if kv.shape[2] != size:
            key, value = (part.unflatten(2, (heads, size)).transpose(1, 2) for part in kv.chunk(2, dim=2))
            attended = self._softmax_sum(query.transpose(1, 2), key, value, self.mask, scale, large_scores)
            return attended.transpose(1, 2).flatten(2)
        # The heads become further rows of queries, so the shared vectors are read once and never copied.
        if self._folded_mask is None and (mask := self.mask) is not None:
            self._folded_mask = mask.unsqueeze(-2).expand(*mask.shape[:-1], heads, -1).flatten(-3, -2)
        shared, folded = kv[:, None], query.flatten(1, 2)[:, None]
        return self._softmax_sum(folded, shared, shared, self._folded_mask, scale, large_scores).reshape(rows, new, -1)

    def _softmax_sum(
        self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float, large_scores: bool
    ) -> Tensor:
        """PyTorch's kernels hold the scores in float32 anyway."""
        return F.scaled_dot_product_attention(query, key, value, mask, scale=scale)

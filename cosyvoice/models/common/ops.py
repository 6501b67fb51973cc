"""The runs of small operations between matmuls, which a back end may fuse into one kernel each."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

TABLE_HEAD = 3  # columns of a batch's table before its page numbers


class PagedLayer(NamedTuple):
    """One attention layer's place in the cache, for a kernel that reads pages where they lie."""

    kv: Tensor  # [pages, steps, layers, branches, positions, width]
    step: Tensor  # [1]
    layer: int
    table: Tensor  # [requests, (cached pages, new tokens, pages to fill, `past_pages` numbers, then those to fill)]
    past_pages: int
    per_token: int  # positions
    chunked: bool


class Ops:
    """On plain PyTorch. All of them compute in float32, and `dtype` is that of the matmul that comes next."""

    reads_pages = False

    def norm(
        self,
        h: Tensor,
        weight: Tensor,
        bias: Tensor,
        eps: float,
        dtype: torch.dtype,
        *,
        delta: Tensor | None = None,
        gate: Tensor | None = None,
        mish_plus: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Return `h + gate * delta` and its layer norm. With `mish_plus`, the second is its mish plus that."""
        if delta is not None:
            h = h + delta if gate is None else torch.addcmul(h, gate, delta.float())
        normed = F.layer_norm(h.float(), weight.shape, weight, bias, eps)
        return h, (normed if mish_plus is None else F.mish(normed) + mish_plus).to(dtype)

    def taps(self, x: Tensor, state: Tensor, last_inputs: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """Return a causal convolution's input as rows for a matmul, [rows, new, kernel * channels], and its next state.

        `state` is [rows, kernel - 1, channels], and `last_inputs` says where the next lies in it and `x` together.
        """
        padded = torch.cat([state, x.float()], dim=1)
        return side_by_side(padded, state.shape[1] + 1).to(dtype), padded.gather(1, last_inputs.expand_as(state))

    def rotate(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        """Turn the adjacent pairs of the first head of [rows, positions, width], which may be overwritten."""
        size = 2 * cos.shape[2]
        even, odd = x[:, :, 0:size:2].float(), x[:, :, 1:size:2].float()
        turned = torch.stack([even * cos - odd * sin, odd * cos + even * sin], dim=3).flatten(2)
        return torch.cat([turned.to(x.dtype), x[:, :, size:]], dim=2)

    def snake(self, x: Tensor, alpha: Tensor, reciprocal: Tensor, valid: Tensor | None, dtype: torch.dtype) -> Tensor:
        """Of [rows, channels, time], and zero wherever `valid`, [rows, 1, time], is false."""
        x = x.float()
        return masked(torch.addcmul(x, (x * alpha).sin().square(), reciprocal), valid).to(dtype)

    def paged_attention(self, query: Tensor, kv: Tensor, place: PagedLayer, scale: float) -> Tensor:
        """If `reads_pages`: `LayerCache.self_attention`, which also saves `kv`."""
        raise NotImplementedError


def side_by_side(x: Tensor, kernel: int) -> Tensor:
    """[rows, positions, channels] to each run of `kernel` positions: [rows, runs, kernel * channels]."""
    return torch.cat([x[:, tap : (tap + 1 - kernel) or None] for tap in range(kernel)], dim=2) if kernel > 1 else x


def masked(x: Tensor, valid: Tensor | None) -> Tensor:
    return x if valid is None else x * valid

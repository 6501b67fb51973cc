"""The operations that the networks are written in. This class is plain PyTorch, and a subclass may fuse them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cosyvoice.models.base import Qwen2Config, SamplingConfig
from cosyvoice.models.cache import History, LayerCache, LmCache, Timing
from cosyvoice.models.layers import Conv, Linear, Modulation, Norm, RawLinear
from cosyvoice.models.sampling import sample

Residual = Any  # a float32 tensor; or, after `deferred`, something that can only be normed and then added to
Rotation = tuple[Tensor, Tensor]  # cosines and sines


class Signal(NamedTuple):
    values: Tensor  # [rows, time, channels]
    timing: Timing


class Convolved(NamedTuple):
    out: Tensor  # after the activation, if there is one
    sum: Tensor | None  # before it, in float32; there whenever `keeps_sum` asks


class Ops:
    reads_pages = False  # whether the flow's attention reads its cache where it lies, so no shape depends on the past

    def reads_blocks(self, config: Qwen2Config) -> bool:
        """The same for an LM of that size."""
        return False

    def linear(
        self,
        x: Residual,
        layer: Linear,
        *,
        norm: Norm | Modulation | None = None,
        act: nn.Module | None = None,
        times: Linear | None = None,
        residual: Residual = None,
        gate: Tensor | None = None,
        deferred: bool = False,
        dtype: torch.dtype | None = None,
    ) -> Residual:
        """`residual + gate * act(layer(norm(x))) * times(norm(x))`, with whichever of those are given.

        The result is in `dtype`: by default float32 with a residual, and otherwise the layer's. `deferred` promises
        that a norm comes next, which may then do the sum.
        """
        if norm is not None:
            x = self.norm(x, norm, layer.dtype)
        y = self.matmul(x, layer)
        if act is not None:
            y = act(y)
        if times is not None:
            y = y * self.matmul(x, times)
        if residual is not None:
            y = residual.float() + (y if gate is None else y * gate)
        return y if dtype is None else y.to(dtype)

    def norm_and_linear(self, h: Residual, norm: Norm, layer: Linear) -> tuple[Tensor, Tensor]:
        """For a caller that needs the norm's result too."""
        x = self.norm(h, norm, layer.dtype)
        return x, self.linear(x, layer)

    def matmul(self, x: Tensor, layer: Linear) -> Tensor:
        return layer(x)

    def norm(
        self, h: Residual, layer: Norm | Modulation, dtype: torch.dtype, *, mish_plus: Tensor | None = None
    ) -> Tensor:
        """Computed in float32. With `mish_plus`, the result is the norm's mish plus that."""
        if isinstance(layer, Modulation):
            normed = torch.addcmul(layer.bias, F.layer_norm(h.float(), h.shape[-1:], eps=layer.eps), layer.weight)
        elif layer.bias is None:
            normed = F.rms_norm(h.float(), layer.weight.shape, layer.weight, layer.eps)
        else:
            normed = F.layer_norm(h.float(), layer.weight.shape, layer.weight, layer.bias, layer.eps)
        return (normed if mish_plus is None else F.mish(normed) + mish_plus).to(dtype)

    def conv(
        self,
        x: Tensor,
        layer: Conv,
        history: History,
        *,
        timing: Timing = Timing(),  # noqa: B008 (immutable)
        residuals: Sequence[Signal] = (),
        scale: float = 1.0,
        act: nn.Module | None = None,
        keeps_sum: bool = False,
    ) -> Convolved:
        """`act(scale * (layer(x) + residuals))`. `timing` is the output's; up to two residuals are delayed to match."""
        x = x.to(layer.matmul.dtype)
        total = self.convolve(history.extend(x, layer.carried, timing.rate), layer).float()
        for values, own in residuals:
            total = total + history.delay(values, timing.delay - own.delay, timing.rate)
        if scale != 1:
            total = total * scale
        return Convolved(total if act is None else history.silenced(act(total), timing), total)

    def convolve(self, x: Tensor, layer: Conv) -> Tensor:
        """With no padding."""
        if layer.im2col:
            taps = [x[:, tap : (tap + 1 - layer.taps) or None] for tap in range(layer.taps)]
            return self.matmul(torch.cat(taps, dim=2), layer.matmul)
        # As an image of one line, since only those stay channels last.
        weight = layer.matmul.weight.view(layer.outputs, 1, layer.taps, -1).permute(0, 3, 1, 2)
        line = x.unsqueeze(1).permute(0, 3, 1, 2)
        return (
            F.conv2d(line, weight, layer.matmul.bias, dilation=(1, layer.dilation), groups=layer.groups).squeeze(2).mT
        )

    def activate(self, h: Signal, act: nn.Module, history: History, dtype: torch.dtype) -> Tensor:
        """The same as `conv` ends with, for a sum that several layers go on from."""
        return history.silenced(act(h.values), h.timing).to(dtype)

    def rotate(self, parts: Sequence[Tensor], rotation: Rotation) -> list[Tensor]:
        """Turn the adjacent pairs of the first head of one or two [rows, time, width], which may be overwritten."""
        (cos, sin), turned = rotation, []
        size = 2 * cos.shape[2]
        for x in parts:
            even, odd = x[:, :, 0:size:2].float(), x[:, :, 1:size:2].float()
            head = torch.stack([even * cos - odd * sin, odd * cos + even * sin], dim=3).flatten(2)
            turned.append(torch.cat([head.to(x.dtype), x[:, :, size:]], dim=2))
        return turned

    def attention(self, query: Tensor, kv: Tensor, cache: LayerCache, *, large_scores: bool = False) -> Tensor:
        """[rows, new, heads, size] to [rows, new, heads * size], over the cache's past and `kv`, which it then keeps.

        `kv` is [rows, new, keys then values]. `large_scores` must be held in float32.
        """
        return self.attend(query, cache.with_past(kv), cache.mask, large_scores)

    def attend(self, query: Tensor, kv: Tensor, mask: Tensor | None, large_scores: bool) -> Tensor:
        """The same, where `kv` has the past in it."""
        heads, size = query.shape[2:]
        key, value = (part.unflatten(2, (heads, size)).transpose(1, 2) for part in kv.chunk(2, dim=2))
        attended = self.softmax_sum(query.transpose(1, 2), key, value, mask, size**-0.5, large_scores)
        return attended.transpose(1, 2).flatten(2)

    def factored_attention(self, query: Tensor, x: Tensor, key_value: RawLinear, cache: LayerCache) -> Tensor:
        """`attention` to `key_value(x)`, but the cache keeps `x`: the weights are applied on the queries' side."""
        heads, size = query.shape[2:]
        to_key, to_value = key_value.weight.view(2, heads, size, -1)
        # The heads become further rows of queries, so the cached vectors are read once and never copied.
        folded, shared = (query.transpose(1, 2) @ to_key).flatten(1, 2)[:, None], cache.with_past(x)[:, None]
        mixed = self.softmax_sum(folded, shared, shared, cache.mask_by_head(heads), size**-0.5, False)
        return (mixed[:, 0].unflatten(1, (heads, -1)) @ to_value.mT).transpose(1, 2).flatten(2)

    def softmax_sum(
        self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float, large_scores: bool
    ) -> Tensor:
        """PyTorch's kernels hold the scores in float32 anyway."""
        return F.scaled_dot_product_attention(query, key, value, mask, scale=scale)

    def lm_attention(self, qkv: Tensor, layer: int, cache: LmCache) -> Tensor:
        """Causal attention with rotary positions. `qkv` is [rows, tokens, queries then keys then values]."""
        config, (cos, sin) = cache.config, cache.rotation
        heads = qkv.unflatten(-1, (-1, config.head_size))
        turning, value = heads.split([config.heads + config.kv_heads, config.kv_heads], dim=-2)
        turned = (turning * cos + turning.roll(config.head_size // 2, dims=-1) * sin).to(value.dtype)
        query, key = turned.split([config.heads, config.kv_heads], dim=-2)
        return cache.attend(layer, query, key, value).flatten(-2)

    def sample(self, logits: Tensor, windows: Tensor, plans: Tensor, config: SamplingConfig, end: int) -> Tensor:
        return sample(logits, windows, plans, config, end)

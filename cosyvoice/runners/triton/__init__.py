"""`Ops` as Triton kernels. What a kernel cannot take goes to the plain PyTorch op."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from triton.runtime import driver

from cosyvoice.models.base import Qwen2Config, SamplingConfig
from cosyvoice.models.cache import BLOCK_TOKENS, CacheBatch, History, LayerCache, LmBlocks, LmCache, Timing
from cosyvoice.models.layers import Conv, Linear, Modulation, Norm, RawLinear, Snake
from cosyvoice.models.ops import Convolved, Ops, Residual, Rotation, Signal
from cosyvoice.runners.triton import kernels, tiles
from cosyvoice.runners.triton.tiles import Tile

ELEMENTS = 1024  # for each program of the kernels that have no matmul
_LEAST_DOT = 16  # of each side of a tile
_CUBLAS_WIDTH = 1024  # from so many inputs and outputs on, cuBLAS is the faster


class Card(NamedTuple):
    shared_bytes: int  # that one program may have
    from_hopper: bool  # compute 9.0 or later: dependent launch, and matmuls that read shared memory directly
    is_real: bool = True  # not Triton's interpreter

    @classmethod
    def of(cls, device: torch.device) -> "Card":
        if device.type != "cuda":
            return cls(1 << 30, from_hopper=False, is_real=False)
        shared_bytes = driver.active.utils.get_device_properties(device.index)["max_shared_mem"]
        return cls(shared_bytes, from_hopper=torch.cuda.get_device_capability(device) >= (9, 0))


@dataclass
class _Deferred:
    """`h + gate * sum(parts)`. The norm that reads it leaves the sum in `h`."""

    h: Tensor
    parts: Tensor | None  # [splits, ...]
    gate: Tensor | None


class TritonOps(Ops):
    reads_pages = True
    matmul_dtypes: Sequence[torch.dtype] = (torch.float16, torch.bfloat16)  # cuBLAS and cuDNN keep float32

    def __init__(self, card: Card, *, for_lm: bool = False) -> None:
        self.card, self._matmul_tiles = card, "lm matmul" if for_lm else "matmul"

    def launch(self, kernel: Any, grid: tuple[int, ...], *arguments: object, **constants: object) -> None:
        kernel[grid](*arguments, **constants)

    def _launch_early(self, kernel: Any, grid: tuple[int, ...], *arguments: object, **constants: object) -> None:
        """For a kernel that waits for its inputs itself."""
        self.launch(kernel, grid, *arguments, **constants, PDL=self.card.from_hopper, launch_pdl=self.card.from_hopper)

    # Matmuls and norms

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
        is_fused = self._takes(layer) and _activation(act) in ("", "silu", "gelu", "gelu_tanh")
        residual = _settled(residual)
        if deferred:
            if is_fused:
                parts = self._matmul(x, layer, torch.float32, norm, act, times, may_split=True)[1]
            else:
                parts = self.linear(x, layer, norm=norm, act=act, times=times)[None]
            return _Deferred(residual, parts, gate)
        if is_fused and gate is None and (times is None or times.bias is None):
            dtype = dtype or (layer.dtype if residual is None else torch.float32)
            return self._matmul(x, layer, dtype, norm, act, times, residual)[1][0]
        is_alone = all(part is None for part in (times, residual, dtype))
        if _activation(act) == "gelu_tanh" and is_alone and self.card.is_real and layer.bias is not None:
            x = x.to(layer.dtype) if norm is None else self.norm(x, norm, layer.dtype)
            y = torch._addmm_activation(layer.bias, x.flatten(0, -2), layer.weight.T, use_gelu=True)  # as an epilogue
            return y.unflatten(0, x.shape[:-1])
        return super().linear(x, layer, norm=norm, act=act, times=times, residual=residual, gate=gate, dtype=dtype)

    def norm_and_linear(self, h: Residual, norm: Norm, layer: Linear) -> tuple[Tensor, Tensor]:
        if not self._takes(layer):
            return super().norm_and_linear(h, norm, layer)
        x, y = self._matmul(h, layer, layer.dtype, norm, keeps_normed=True)
        return x, y[0]

    def _takes(self, layer: Linear) -> bool:
        is_large = self._matmul_tiles == "matmul" and min(layer.weight.shape) >= _CUBLAS_WIDTH
        return layer.dtype in self.matmul_dtypes and layer.weight.shape[1] % _LEAST_DOT == 0 and not is_large

    def _matmul(
        self,
        x: Residual,
        layer: Linear,
        dtype: torch.dtype,
        norm: Norm | Modulation | None = None,
        act: nn.Module | None = None,
        times: Linear | None = None,
        residual: Tensor | None = None,
        *,
        may_split: bool = False,
        keeps_normed: bool = False,
    ) -> tuple[Tensor, Tensor]:
        """The matmul's input, and its result as partial sums: [splits, ..., outputs]."""
        (width, depth), shape = layer.weight.shape, (x.h if isinstance(x, _Deferred) else x).shape
        rows = math.prod(shape[:-1])
        tile = tiles.nearest(self._matmul_tiles, depth, width, rows)
        # Few rows do a layer norm in this kernel. Many would repeat it too often.
        norms = isinstance(norm, Norm) and norm.bias is not None and times is None and tile.stages == 1
        if norms := norms and tile.depth == depth and isinstance(x, Tensor):
            normed = x.new_empty(shape, dtype=layer.dtype) if keeps_normed else None
        else:
            x = normed = x.to(layer.dtype) if norm is None else self.norm(x, norm, layer.dtype)
            weights = 1 if times is None else 2
            tile = tile if tile.stages > 1 else tiles.WITHOUT_NORM
            tile = tiles.fitted(
                tile._replace(depth=math.gcd(tile.depth, depth)),
                self.card.shared_bytes,
                lambda one: one.stages * one.depth * (one.rows + weights * one.columns) * layer.dtype.itemsize,
            )
        wanted = tile.splits if may_split and layer.bias is None and act is None and times is None else 1
        span = _cdiv(depth // tile.depth, wanted) * tile.depth
        out = x.new_empty((_cdiv(depth, span), *shape[:-1], width), dtype=dtype)
        affine = (norm.weight, norm.bias) if norms and norm is not None else (None, None)
        optional = (
            None if times is None else times.weight,
            layer.bias,
            None if residual is None else residual.contiguous(),
            *affine,
        )
        self._launch_early(
            kernels.linear,
            (_cdiv(width, tile.columns), _cdiv(rows, tile.rows), len(out)),
            *(x.contiguous(), layer.weight, *_or(out, *optional, normed), out, rows, norm.eps if norm else 0.0),
            K=depth,
            N=width,
            NORMS=norms,
            KEEPS_NORMED=norms and keeps_normed,
            HAS_BIAS=layer.bias is not None,
            ACT=_activation(act),
            TIMES=times is not None,
            ADDS=residual is not None,
            SPAN=span,
            **({} if self.card.from_hopper else {"maxnreg": 255}),
            LINES=_power_of_2(_cdiv(tile.columns * depth, 64)),
            **_matmul_options(tile),
        )
        return x if normed is None else normed, out

    def norm(
        self, h: Residual, layer: Norm | Modulation, dtype: torch.dtype, *, mish_plus: Tensor | None = None
    ) -> Tensor:
        own = h if isinstance(h, _Deferred) else _Deferred(h, None, None)
        x, parts, width = own.h.contiguous(), own.parts, own.h.shape[-1]
        total = None if parts is None else torch.empty_like(x, dtype=torch.float32)
        normed, rows, (each, block) = torch.empty_like(x, dtype=dtype), x.numel() // width, _row_tile(width)
        gate = None if parts is None else own.gate
        # Each is [width], or [rows or 1, 1, width]; only `mish_plus` may differ from position to position.
        plus, positions = mish_plus, x.shape[-2]
        if plus is not None and plus.shape[1] > 1:
            plus, positions = plus.expand_as(x).contiguous().view(-1, 1, width), 1
        optional = None if parts is None else parts.contiguous(), gate, layer.weight, layer.bias, plus, total
        self._launch_early(
            kernels.add_norm,
            (_cdiv(rows, each),),
            *(x, *_or(normed, *optional), normed, rows, positions, layer.eps),
            PARTS=0 if parts is None else len(parts),
            HAS_GATE=gate is not None,
            IS_RMS=layer.bias is None,
            HAS_MISH=plus is not None,
            GATE_STRIDE=_row_stride(gate),
            NORM_STRIDE=_row_stride(layer.weight),
            PLUS_STRIDE=_row_stride(plus),
            WIDTH=width,
            ROWS=each,
            BLOCK=block,
        )
        own.h, own.parts = x if total is None else total, None
        return normed

    # Convolutions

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
        dtype, group_outputs = layer.matmul.dtype, layer.outputs // layer.groups
        if (
            dtype not in self.matmul_dtypes
            or _activation(act) not in ("", "snake", "leaky", "mish")
            or (layer.groups > 1 and group_outputs % _LEAST_DOT)
            or (history.saved is None if layer.carried else residuals)
        ):
            return super().conv(x, layer, history, timing=timing, residuals=residuals, scale=scale, act=act)
        x, (rows, x_size, _), counts = x.to(dtype).contiguous(), x.shape, history.counts
        size, shifts = x_size + layer.carried - layer.reach, [timing.delay - one.timing.delay for one in residuals]

        def state(positions: int, width: int) -> list[Tensor | None]:
            """Its share of the saved state, and of the next."""
            if not positions:
                return [None, None]
            history.kept.append(x.new_empty(rows, positions * width))
            return [history.take(positions * width), history.kept[-1]]

        saved, kept = state(layer.carried, layer.inputs)
        added: list[Tensor | None] = []
        for (values, _), shift in zip(residuals, shifts, strict=True):
            added += values.float().contiguous(), *state(shift, layer.outputs)
        summed = x.new_empty(rows, size, layer.outputs, dtype=torch.float32) if keeps_sum or act is None else None
        activated = None if act is None else x.new_empty(rows, size, layer.outputs)
        snake = (act.alpha, act.reciprocal) if isinstance(act, Snake) else (None, None)
        optional = counts, saved, kept, *added, *[None] * (6 - len(added)), *snake, summed, activated
        shift, other_shift, *_ = *shifts, 0, 0
        offsets = (layer.inputs, saved.stride(0), saved.storage_offset()) if saved is not None else ()
        tile = self._conv_tile(layer, rows * size, len(residuals))
        self.launch(
            kernels.conv,
            (_cdiv(layer.outputs, tile.columns), _cdiv(size + max(shift, other_shift), tile.rows), rows),
            *(x, layer.matmul.weight, layer.matmul.bias, *_or(x, *optional)),
            *(size, x_size, layer.taps, layer.dilation, layer.carried, 0 if counts is None else counts.stride(0)),
            *(*timing, shift, other_shift, float(scale), act.negative_slope if isinstance(act, nn.LeakyReLU) else 0.0),
            INPUTS=layer.inputs,
            OUTPUTS=layer.outputs,
            GROUPS=layer.groups,
            SAVED_STRIDE=0 if saved is None else saved.stride(0),
            ALIGNMENT=math.gcd(16 // dtype.itemsize, *offsets, x.storage_offset()),
            SKIPS=counts is not None and counts.shape[1] > 1,
            MASKS=history.masks,
            ADDS=len(residuals),
            KEEPS_SUM=summed is not None,
            ACT=_activation(act),
            ON_CARD=self.card.is_real,
            **_matmul_options(tile),
        )
        return Convolved(_or(x, summed if activated is None else activated)[0], summed)

    def _conv_tile(self, layer: Conv, positions: int, residuals: int) -> Tile:
        tile = tiles.nearest("conv" if layer.groups == 1 else "grouped conv", layer.outputs, positions)
        outputs = layer.outputs // layer.groups
        if residuals > 1:  # or their tiles would not fit the registers
            tile = tile._replace(columns=min(tile.columns, 64))
        columns = math.gcd(tile.columns, outputs)  # so that no tile spans two groups, or is half empty
        if layer.groups == 1 and columns < 64:
            columns = min(tile.columns, _dot_size(outputs))
        depth = min(tile.depth, _dot_size(layer.inputs // layer.groups))
        return tiles.fitted(
            tile._replace(columns=columns, depth=depth),
            self.card.shared_bytes,
            lambda one: one.stages * one.depth * (one.rows + one.columns) * layer.matmul.dtype.itemsize,
        )

    def activate(self, h: Signal, act: nn.Module, history: History, dtype: torch.dtype) -> Tensor:
        if not isinstance(act, Snake):
            return super().activate(h, act, history, dtype)
        x, (rows, size, width), counts = h.values.contiguous(), h.values.shape, history.counts
        out, (each, block) = torch.empty_like(x, dtype=dtype), _row_tile(width, 2 * ELEMENTS)
        self.launch(
            kernels.snake,
            (_cdiv(size, each), rows),
            *(x, act.alpha, act.reciprocal, *_or(x, counts), out, size, 0 if counts is None else counts.stride(0)),
            *h.timing,
            MASKS=history.masks,
            WIDTH=width,
            ROWS=each,
            BLOCK=block,
            ON_CARD=self.card.is_real,
        )
        return out

    # Attention

    def rotate(self, parts: Sequence[Tensor], rotation: Rotation) -> list[Tensor]:
        first, last, (rows, new, _) = parts[0], parts[-1], parts[0].shape
        if any(part.stride() != (new * first.stride(1), first.stride(1), 1) for part in parts):
            return super().rotate(parts, rotation)
        cos, sin = (part.expand(rows, -1, -1).contiguous() for part in rotation)
        each, block = _row_tile(cos.shape[2])
        sizes = {"STRIDE": first.stride(1), "PAIRS": cos.shape[2], "ROWS": each, "BLOCK": block}
        self._launch_early(
            kernels.rotate, (_cdiv(rows * new, each), len(parts)), first, last, cos, sin, rows * new, **sizes
        )
        return list(parts)

    def attention(self, query: Tensor, kv: Tensor, cache: LayerCache, *, large_scores: bool = False) -> Tensor:
        if not isinstance(cache, CacheBatch):
            return super().attention(query, kv, cache, large_scores=large_scores)
        query, kv = _evenly_spaced(query.flatten(2)).view_as(query), _evenly_spaced(kv)
        tile = self._attention_tile("paged attention", query, query.shape[3], 2)
        return self._attend(
            kernels.paged_attention,
            tile,
            query,
            kv,
            cache,
            query.stride(1),
            kv.stride(1),
            BLOCK=_dot_size(query.shape[3]),
        )

    def factored_attention(self, query: Tensor, x: Tensor, key_value: RawLinear, cache: LayerCache) -> Tensor:
        if not isinstance(cache, CacheBatch):
            return super().factored_attention(query, x, key_value, cache)
        tile, width = self._attention_tile("factored attention", query, x.shape[2], 1), x.shape[2]
        sizes = {"WIDTH": width, "WIDTH_BLOCK": _dot_size(width)}
        sizes["BLOCK"] = _dot_size(query.shape[3]) if query.dtype.itemsize == 2 else _LEAST_DOT
        query, x, weights = query.contiguous(), x.contiguous(), key_value.weight.chunk(2)
        return self._attend(kernels.factored_attention, tile, query, x, cache, *weights, **sizes)

    def _attention_tile(self, kernel: str, query: Tensor, width: int, loads: int) -> Tile:
        """Each key takes `loads` vectors of that `width`."""
        if query.dtype not in self.matmul_dtypes:
            return tiles.WIDE_FLOAT32_ATTENTION if width > 64 else tiles.FLOAT32_ATTENTION
        vector = _power_of_2(width) * query.dtype.itemsize
        tile = tiles.nearest(kernel, width, query.shape[0] * query.shape[1])
        if tile.rows >= 64 and not self.card.from_hopper:  # whose matmuls hold both operands in registers
            tile = tile._replace(rows=32, warps=8) if width > 64 else tile._replace(depth=min(tile.depth, 64))
        return tiles.fitted(
            tile, self.card.shared_bytes, lambda one: (one.stages * one.depth * loads + one.rows) * vector
        )

    def _attend(
        self, kernel: Any, tile: Tile, query: Tensor, kv: Tensor, cache: CacheBatch, *more: object, **constants: int
    ) -> Tensor:
        (rows, new, heads, size), (pages, _, table, per_token, shape) = query.shape, cache.place
        out = query.new_empty(rows, new, heads * size)
        self._launch_early(
            kernel,
            (_cdiv(new, tile.rows), heads, rows),
            *(query, kv, out, pages, table, cache.next_layer(), shape.past_pages, table.stride(0), new),
            *(*pages.stride()[:2], *more),
            PER_TOKEN=per_token,
            IS_CHUNKED=shape.chunked,
            BRANCHES=pages.shape[3],
            PAGE=pages.shape[4],
            HEADS=heads,
            SIZE=size,
            QUERIES=tile.rows,
            KEYS=tile.depth,
            num_warps=tile.warps,
            num_stages=tile.stages,
            maxnreg=255,  # or the assembler spills a few to fit more programs
            **constants,
        )
        return out

    # The LM

    def reads_blocks(self, config: Qwen2Config) -> bool:
        size = config.head_size
        return size == _power_of_2(size) >= _LEAST_DOT and config.heads <= _LEAST_DOT * config.kv_heads

    def lm_attention(self, qkv: Tensor, layer: int, cache: LmCache) -> Tensor:
        config, (rows, tokens, _) = cache.config, qkv.shape
        if not (isinstance(cache, LmBlocks) and self.reads_blocks(config)):
            return super().lm_attention(qkv, layer, cache)
        out = qkv.new_empty(rows, tokens, config.heads * config.head_size)
        tile = self._attention_tile("lm attention", qkv, config.head_size, 2)
        # A prompt's tokens see each other, so all are saved first.
        for saves, attends in [(True, False), (False, True)] if tokens > 1 else [(True, True)]:
            self._launch_early(
                kernels.lm_attention,
                (rows * tokens, config.kv_heads),
                *(qkv.contiguous(), *cache.rotations, cache.kv[layer], cache.table, cache.positions.contiguous(), out),
                *(tokens, cache.table.stride(0)),
                HEADS=config.heads,
                KV_HEADS=config.kv_heads,
                SIZE=config.head_size,
                BLOCK=BLOCK_TOKENS,
                KEYS=tile.depth,
                SAVES=saves,
                ATTENDS=attends,
                num_warps=tile.warps,
                num_stages=tile.stages,
            )
        return out

    def sample(self, logits: Tensor, windows: Tensor, plans: Tensor, config: SamplingConfig, end: int) -> Tensor:
        if max(config.top_k, config.window) > 32:
            return super().sample(logits, windows, plans, config, end)
        out, size = logits.new_empty(len(logits), dtype=torch.int64), logits.shape[1]
        self.launch(
            kernels.sample,
            (len(logits),),
            *(logits.contiguous(), windows, plans.contiguous(), out, windows.stride(0)),
            *(float(config.top_p), float(config.window * config.repeat_share)),
            N=size,
            END=end,
            TOP_K=min(config.top_k, end),
            WINDOW=config.window,
            BLOCK=_power_of_2(size),
            num_warps=8,
            maxnreg=255,
        )
        return out


def _activation(act: nn.Module | None) -> str:
    if isinstance(act, nn.GELU):
        return "gelu" if act.approximate == "none" else "gelu_tanh"
    names: dict[type, str] = {type(None): "", nn.SiLU: "silu", nn.LeakyReLU: "leaky", nn.Mish: "mish", Snake: "snake"}
    return names.get(type(act), "other")


def _settled(h: Residual) -> Any:
    if isinstance(h, _Deferred):
        assert h.parts is None, "a deferred sum must be normed before it is added to"
        return h.h
    return h


def _or(unused: Tensor, *tensors: Tensor | None) -> list[Tensor]:
    """A kernel needs some pointer for each that it will not use."""
    return [unused if tensor is None else tensor for tensor in tensors]


def _row_stride(vectors: Tensor | None) -> int:
    return 0 if vectors is None or vectors.numel() == vectors.shape[-1] else vectors.stride(0)


def _evenly_spaced(x: Tensor) -> Tensor:
    """[rows, positions, width], with one stride from each position to the next. A slice of a wider one will do."""
    return x if x.stride(2) == 1 and x.stride(0) == x.shape[1] * x.stride(1) else x.contiguous()


def _matmul_options(tile: Tile) -> dict[str, int]:
    return {"BM": tile.rows, "BN": tile.columns, "BK": tile.depth, "num_warps": tile.warps, "num_stages": tile.stages}


def _row_tile(width: int, elements: int = 0) -> tuple[int, int]:
    """The rows that a program takes, and their width rounded up."""
    block = _power_of_2(width)
    return max((elements or ELEMENTS) // block, 1), block


def _power_of_2(least: int) -> int:
    return 1 << (least - 1).bit_length()


def _dot_size(least: int) -> int:
    return max(_power_of_2(least), _LEAST_DOT)


def _cdiv(count: int, size: int) -> int:
    return -(-count // size)

"""What a layer sees of earlier positions. The past always ends on a chunk boundary, so new frames see all of it."""

import torch
from torch import Tensor
from torch.nn import functional as F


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

    def __init__(
        self,
        mask: Tensor | None,
        past: int = 0,
        past_lengths: Tensor | None = None,
        conv_state: Tensor | None = None,
        kept_lengths: Tensor | None = None,
    ) -> None:
        """`conv_state` is [rows, positions, all convolutions' channels]; the next is taken after `kept_lengths`."""
        self.mask = mask  # broadcasts to [rows, heads, new, past + new]
        self.past, self._past_lengths = past, past_lengths
        self._conv_state, self._next_conv_state, self._channel = conv_state, list[Tensor](), 0
        if conv_state is not None and kept_lengths is not None:
            steps = torch.arange(conv_state.shape[1], device=conv_state.device)
            self._last_inputs = (kept_lengths[:, None] + steps)[:, :, None]

    def positions(self, x: Tensor) -> Tensor:
        """[rows or 1, new]: where each position of `x` lies, counted from the start of the prompt."""
        new = torch.arange(x.shape[1], device=x.device)[None]
        return new if self._past_lengths is None else self._past_lengths[:, None] + new

    def with_past(self, kv: Tensor) -> Tensor:
        """What attention remembers: [rows, new, width] to [rows, past + new, width]."""
        return kv

    def with_last_inputs(self, x: Tensor, count: int) -> Tensor:
        """A causal convolution's input: [rows, new, channels] to [rows, count + new, channels]."""
        if self._conv_state is None:
            return F.pad(x, (0, 0, count, 0))
        channels = x.shape[2]
        padded = torch.cat([self._conv_state[:, :, self._channel : self._channel + channels], x], dim=1)
        self._channel += channels
        self._next_conv_state.append(padded.gather(1, self._last_inputs.expand(-1, -1, channels)))
        return padded

    def next_conv_state(self) -> Tensor:
        return torch.cat(self._next_conv_state, dim=2)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float, large_scores: bool = False) -> Tensor:
        """All are [rows, heads, positions, size]; key and value may have one head, shared by all.

        `large_scores` must be held in float32, as PyTorch's kernels do anyway.
        """
        key, value = (part.expand(-1, query.shape[1], -1, -1) for part in (key, value))
        return F.scaled_dot_product_attention(query, key, value, self.mask, scale=scale)

"""Who may attend to whom. Saved frames always end on a chunk boundary, so new frames see all of them."""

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

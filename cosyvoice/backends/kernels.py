"""The flow and vocoder as one worker runs them."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from cosyvoice.models.common.flow import Flow
from cosyvoice.models.common.graphs import MIN_SIZE, Executor
from cosyvoice.models.common.hift import Vocoder
from cosyvoice.models.common.paged_cache import History, StateLayout
from cosyvoice.models.common.solver import Velocity, eager_velocity
from cosyvoice.models.cosyvoice2.vocoder import VocoderBody


@dataclass(frozen=True)
class Networks:
    flow: Flow
    vocoder: Vocoder
    layout: StateLayout


@dataclass(frozen=True)
class Kernels:
    """A back end supplies the two heavy parts; the rest always runs on PyTorch."""

    networks: Networks
    velocity: Velocity
    vocoder_body: VocoderBody


def make_kernels(networks: Networks, step: Executor | None = None, body: Executor | None = None) -> Kernels:
    return Kernels(networks, partial(_velocity, networks.flow, step), partial(_vocoder_body, networks.vocoder, body))


def _velocity(flow: Flow, executor: Executor | None, features: Tensor, step: int, history: History) -> Tensor:
    rows, new = history.rows, history.new
    call = executor.bind((rows, new, max(history.past, MIN_SIZE))) if executor else None
    if call is None:
        return eager_velocity(flow, features, step, history)
    tensors = call.tensors
    if history.ragged or call.sizes != (rows, new, history.past):
        # Padding is masked, but a NaN that an earlier call left there would pass through the mask.
        for name in ("features", "tails", "past", "past_lengths"):
            tensors[name].zero_()
        tensors["lengths"].fill_(1)
        tensors["chunk_ends"].fill_(1)
    tensors["features"][:rows, :new] = features
    tensors["time_bias"][0] = flow.time_biases[step]
    tensors["tails"][:rows] = history.tails[step]
    tensors["past_lengths"][:rows] = history.past_lengths
    tensors["lengths"][:rows] = history.lengths
    tensors["chunk_ends"][:new] = history.chunk_ends
    history.read(step, slice(None), tensors["past"])
    call.run()
    history.write(step, slice(None), tensors["memory"])
    history.tails[step] = tensors["new_tails"][:rows]
    return tensors["velocity"][:rows, :new]


def _vocoder_body(vocoder: Vocoder, executor: Executor | None, mel: Tensor, spectrum: Tensor) -> Tensor:
    call = executor.bind(tuple(mel.shape[:2])) if executor and mel.shape[1] >= MIN_SIZE else None
    if call is None:
        # A CPU gains nothing from a batch, and oneDNN would build and keep kernels for each size of it.
        rows = 1 if mel.device.type == "cpu" else len(mel)
        return torch.cat([vocoder.body(*part) for part in zip(mel.split(rows), spectrum.split(rows), strict=True)])
    call.tensors["mel"].copy_(mel)
    call.tensors["spectrum"].copy_(spectrum)
    call.run()
    return call.tensors["output"]

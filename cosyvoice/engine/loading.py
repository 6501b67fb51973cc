"""From a folder and options to networks on their device."""

from dataclasses import replace

import torch

from cosyvoice.backends.device import finish_work, free_bytes
from cosyvoice.backends.kernels import Networks
from cosyvoice.backends.precision import cast_products, pack_products, quantize_products
from cosyvoice.checkpoint.folder import ModelFolder
from cosyvoice.checkpoint.weights import WeightFile
from cosyvoice.engine.options import Options
from cosyvoice.models.common.flow import Flow
from cosyvoice.models.common.hift import Vocoder
from cosyvoice.models.common.qwen2 import Decoder, Embedding, embedding_tables
from cosyvoice.models.common.solver import state_layout

# (share of the free memory, cap in bytes) for saved flow state
_CPU_STATE_LIMITS = (0.5, 8 << 30)
_GPU_STATE_LIMITS = (0.7, 32 << 30)


def read_networks(folder: ModelFolder, options: Options) -> Networks:
    """In float32, on the CPU."""
    config = folder.config
    flow = WeightFile(folder.flow).build(lambda weights: Flow(weights, config.flow, options.flow_steps))
    vocoder = WeightFile(folder.vocoder).build(lambda weights: Vocoder(weights, config.vocoder))
    return Networks(flow, vocoder, state_layout(flow, options.compact_state, torch.float32))


def cast_networks(networks: Networks, options: Options) -> Networks:
    """In place. The encoder, the pitch and the source are cheap, and too sensitive for 16 bits."""
    for heavy in (networks.flow.estimator, networks.vocoder.body):
        cast_products(heavy, options.flow_dtype)
    return replace(networks, layout=replace(networks.layout, dtype=options.flow_dtype))


def place_networks(networks: Networks, options: Options) -> Networks:
    """In place: cast, move to the device and, on a CPU, repack."""
    layout = replace(cast_networks(networks, options).layout, device=options.device)
    flow, vocoder = networks.flow.to(options.device), networks.vocoder.to(options.device)
    finish_work(options.device)  # workers read these on other streams
    if options.device.type == "cpu":
        pack_products(vocoder)
        if options.flow_backend == "onnx" or options.torch_compile:
            pack_products(flow.encoder)
        else:
            spare = ["qkv"] if options.compact_state else []  # compact attention reads that weight in parts
            if options.quantize:
                quantize_products(flow.estimator.middle, spare)  # the first and last stages set the precision of mel
            pack_products(flow, spare)
    return Networks(flow, vocoder, layout)


def load_decoder(folder: ModelFolder, options: Options) -> tuple[Embedding, Decoder]:
    config = folder.config.lm
    decoder = WeightFile(folder.lm).build(lambda weights: Decoder(weights, config))
    cast_products(decoder, options.lm_dtype)
    decoder.to(options.device)
    finish_work(options.device)
    if options.quantize:
        quantize_products(decoder.layers)
    if options.device.type == "cpu":
        pack_products(decoder)
    # A mapping of its own, so that the pages read above are let go once the layers have been repacked or moved.
    return Embedding(WeightFile(folder.lm).build(lambda weights: embedding_tables(weights, config))), decoder


def state_budget(options: Options) -> int:
    if options.state_memory_mb is not None:
        return int(options.state_memory_mb * 1e6)
    if options.on_gpu:
        torch.cuda.empty_cache()
    share, cap = _GPU_STATE_LIMITS if options.on_gpu else _CPU_STATE_LIMITS
    return min(int(share * free_bytes(options.device)), cap)

"""What int8 costs an estimator with trained weights. Whisper's encoder stands in, as the blocks of CosyVoice3's DiT.

It too is a transformer over frames of speech, with heads of 64 and a few channels that are far larger than the rest.
"""

import re
from dataclasses import replace

import pytest
import torch
from huggingface_hub import snapshot_download

from cosyvoice._assets import DEFAULT_VOICE_AUDIO
from cosyvoice.audio.decode import read_audio
from cosyvoice.audio.resample import resample
from cosyvoice.checkpoint.weights import Weights
from cosyvoice.models.cache import BatchShape, PageSpan
from cosyvoice.models.cosyvoice3.flow import Dit, DitConfig
from cosyvoice.models.flow import ESTIMATOR
from cosyvoice.models.registry import open_folder
from cosyvoice.runners.onnx_cpu import OnnxRunner, quantize_cache, write_estimator
from cosyvoice.runners.onnx_writer import largest_int8
from cosyvoice.runners.torch_runner import Runner
from tests.support.signals import snr

pytestmark = pytest.mark.slow

WHISPER = "openai/whisper-base"
NAMES = {
    "attn.to_q": "self_attn.q_proj",
    "attn.to_k": "self_attn.k_proj",
    "attn.to_v": "self_attn.v_proj",
    "attn.to_out.0": "self_attn.out_proj",
    "ff.ff.0.0": "fc1",
    "ff.ff.2": "fc2",
}


@pytest.fixture(scope="module")
def whisper():
    """Its encoder, and for 30 s that begin with speech, the input of its blocks and its result."""
    from transformers import WhisperFeatureExtractor, WhisperModel

    folder = snapshot_download(WHISPER, allow_patterns=["*.json", "*.safetensors"])
    clip = read_audio(DEFAULT_VOICE_AUDIO)
    encoder, extract = WhisperModel.from_pretrained(folder).encoder, WhisperFeatureExtractor.from_pretrained(folder)
    mel = extract(resample(clip.samples, clip.rate, 16000), sampling_rate=16000, return_tensors="pt").input_features
    with torch.inference_mode():
        result = encoder(mel, output_hidden_states=True)
    return encoder.requires_grad_(False), result.hidden_states[0], result.last_hidden_state


def stand_in(folder, encoder):
    """The DiT's input passes unchanged to its blocks, and its output is the first quarter of the channels."""
    sizes, tensors, model = encoder.config, encoder.state_dict(), open_folder(folder).token2wav(1, False)
    width, bins = sizes.d_model, sizes.d_model // 4

    def source(name, shape):
        block = re.fullmatch(r"transformer_blocks\.(\d+)\.(.+)\.(\w+)", name)
        return tensors.get(block and f"layers.{block[1]}.{NAMES[block[2]]}.{block[3]}", torch.zeros(shape))

    config = DitConfig(bins, width, sizes.encoder_layers, sizes.encoder_attention_heads, 64, sizes.encoder_ffn_dim)
    flow, dit = model.flow, Dit(Weights(source), config)
    dit.input.weight, dit.output.weight = torch.eye(width), torch.eye(bins, width)
    dit.frequencies.zero_()
    norms = [norm for layer in encoder.layers for norm in (layer.self_attn_layer_norm, layer.final_layer_norm)]
    rows = [row for norm in norms for row in (norm.bias, norm.weight, torch.ones(width))]
    flow.time_table = torch.stack([*rows, encoder.layer_norm.weight, encoder.layer_norm.bias])[None]
    flow.estimator, flow.config = dit, replace(flow.config, mel_bins=bins)
    return model


@torch.inference_mode()
def output(runner, x):
    span, shape = PageSpan((), 0, x.shape[1] // 2), BatchShape(1, 0, x.shape[1] // 2, False, False, False, False)
    cache = runner.new_cache(1)
    return runner.velocity(cache.place(ESTIMATOR, cache.table([span], shape), shape), x.expand(2, -1, -1))[0]


def test_the_stand_in_computes_what_whisper_does(small3_model, whisper):
    encoder, x, expected = whisper
    made = output(Runner(stand_in(small3_model, encoder)), x)
    assert snr(made, expected[0, :, : made.shape[1]]) > 45  # its GELU is the approximate one


@pytest.mark.parametrize("cache", [torch.float16, torch.int8], ids=["as CosyVoice3", "as CosyVoice2"])
def test_int8_bears_the_peaks_of_trained_weights(small3_model, whisper, cache):
    model, speech = stand_in(small3_model, whisper[0]), whisper[1][:, :300]
    exact, model.flow.estimator.large_scores = output(Runner(model), speech), cache == torch.float16
    quantize_cache(model.flow.estimator)
    agreement = snr(output(OnnxRunner(model, write_estimator(model.flow, int8=True)), speech), exact)
    print(f"{agreement:.1f} dB")
    assert model.flow.cache_specs()[ESTIMATOR].kv_dtype == cache
    # With one scale for all rows of an MLP it is 19 dB. A processor without VNNI has a bit less for each weight.
    assert agreement > (28 if largest_int8() == 127 else 24)

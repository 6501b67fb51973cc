"""What the check of vLLM at load measures on trained weights: for vLLM in each type, and for planted faults.

    python -m tools.calibrate_drift [--device cuda]

Seeded weights have no outliers, so they flatter 16 bits. SmolLM2-135M-Instruct (Hugging Face, Apache-2.0; fetched once)
has the decoder's architecture but for three biases, so it is put into a CosyVoice2 folder. Each fault is printed with
its error, and the limit in bfloat16.
"""

import argparse
import json
import tempfile
from collections.abc import Callable
from pathlib import Path
from unittest import mock

import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file

from cosyvoice import CosyVoice2
from cosyvoice.llm.vllm import drift
from cosyvoice.models.base import Family
from cosyvoice.models.cache import LmCache
from cosyvoice.models.qwen2 import rotation_table
from cosyvoice.models.registry import open_folder
from cosyvoice.models.sampling import sample_rows
from tools.seeded.make_checkpoint import SIZES, make, write_all_but_weights

TRAINED = "HuggingFaceTB/SmolLM2-135M-Instruct"
_SHAPE = {"hidden": 576, "layers": 30, "heads": 9, "kv_heads": 3, "mlp": 1536, "text_vocab": 49152}
_START, _ATTEND = LmCache.__init__, LmCache.attend
_FAULTS: dict[str, tuple[str, Callable[..., object]]] = {
    "no positions": ("__init__", lambda cache, config, table, at: _START(cache, config, table, at * 0)),
    "decoded positions one late": (
        "__init__",
        lambda cache, config, _, at: _START(
            cache, config, rotation_table(config, at.numel() + 1), at + (at > at.numel() - drift.PROBE_STEPS)
        ),
    ),
    "a stale cache in one layer": (
        "attend",
        lambda cache, layer, query, key, value: _ATTEND(cache, layer, query, key, value.roll(int(layer == 15), 1)),
    ),
    "key heads out of order": (
        "attend",
        lambda cache, layer, query, key, value: _ATTEND(cache, layer, query, key.roll(1, 2), value.roll(1, 2)),
    ),
}


def write_folder(folder: Path) -> None:
    make("small", folder, sampled=True)
    with mock.patch.dict(SIZES, small=SIZES["small"] | _SHAPE):
        write_all_but_weights("small", folder, True, "", {})
    config = folder / "CosyVoice-BlankEN/config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"rope_theta": 100000.0, "rms_norm_eps": 1e-5}))
    trained = load_file(hf_hub_download(TRAINED, "model.safetensors"))
    weights = {f"llm.model.{name}": tensor.float() for name, tensor in trained.items()}
    for name in [name for name in weights if name.endswith(("q_proj.weight", "k_proj.weight", "v_proj.weight"))]:
        weights[name.replace("weight", "bias")] = torch.zeros(len(weights[name]))
    table = weights["llm.model.lm_head.weight"] = weights["llm.model.model.embed_tokens.weight"]
    words = table[256 : 256 + 6564].clone()  # common ones stand in for speech tokens
    weights |= {"speech_embedding.weight": words, "llm_decoder.weight": words, "llm_decoder.bias": torch.zeros(6564)}
    torch.save(weights | {"llm_embedding.weight": table[1:3].clone()}, folder / "llm.pt")


def planted_errors(family: Family) -> dict[str, tuple[float, float]]:
    """For an engine with each fault: its error, and what the check would allow in bfloat16, the most lenient type."""
    spec, tokens = family.lm, list[int]()
    prompt = drift.probe_prompt(spec)
    for request in drift.PROBE_REQUESTS:
        start = len(tokens)
        for _ in range(drift.PROBE_STEPS):
            logits = drift.decoder_logits(family, prompt + tokens, 1)
            tokens += sample_rows(logits, [(request, tokens[start:])], spec.sampling, spec.speech_vocab).tolist()
    ends, errors = range(drift.PROBE_STEPS - 1, len(tokens), drift.PROBE_STEPS), {}
    for name, (function, faulty) in _FAULTS.items():
        with mock.patch.object(LmCache, function, faulty):
            logits = torch.cat([drift.decoder_logits(family, prompt + tokens[:end], drift.PROBE_STEPS) for end in ends])
        given = logits.log_softmax(dim=1)
        logprobs = [
            {**top, at: float(row[at])} for top, row, at in zip(drift.likeliest(logits), given, tokens, strict=True)
        ]
        errors[name] = drift.measure_drift(family, torch.bfloat16, torch.device("cpu"), tokens, logprobs)
    return errors


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtype", nargs="*", default=["float32", "float16", "bfloat16"])
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        write_folder(folder := Path(scratch))
        print(json.dumps(planted_errors(open_folder(folder))), flush=True)
        for dtype in args.dtype:
            with CosyVoice2(folder, use_vllm=True, lm_dtype=dtype, device=args.device) as tts:
                print(tts.status().lm, flush=True)


if __name__ == "__main__":
    main()

"""Everything to run on a first visit to a GPU, from a bare clone and with no network.

    python -m tools.gpu_check [--size full3] [--parts tests bench] [--report gpu-report.json]

Each part is a process of its own, stopped before 10 minutes. The report gains each as it ends, so parts may be run in
separate calls. What needs a package that is missing is skipped by name. The exit status is 1 if a part fails.
"""

import argparse
import importlib.util
import json
import os
import platform
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path
from typing import Any, NamedTuple

ROOT = Path(__file__).parents[1]
_PART_SECONDS = 570
# A seeded LM speaks 0.8 s for each byte, so these last from 4 to 19 s.
_TEXTS = ["Hold.", "Your order.", "One moment now.", "It is ready to pick up.", "Go on.", "Thank you, and bye."]
_PROMPT_TOKENS = 87  # 3.5 s, and no multiple of a chunk


class Part(NamedTuple):
    needs: tuple[str, ...] = ()
    tests: str | None = None  # pytest's -k; for the kernels, their folder
    options: dict[str, Any] | None = None  # of the model, for a benchmark


PARTS = {
    "kernels": Part(("pytest", "soundfile", "triton"), tests="tests/kernels"),
    "tests": Part(("pytest", "soundfile"), tests="not (vllm or tensorrt or onnx)"),
    "bench": Part(options={}),
    "bench-trimmed": Part(options={"trim_prompt": True}),
    "bench-float32": Part(options={"fp16": False}),
    "tests-onnx": Part(("pytest", "soundfile", "a CUDA onnxruntime"), tests="onnx"),
    "tests-vllm": Part(("pytest", "soundfile", "vllm"), tests="vllm"),
    "bench-vllm": Part(("vllm",), options={"use_vllm": True}),
    "tests-tensorrt": Part(("pytest", "soundfile", "tensorrt"), tests="tensorrt"),
    "bench-tensorrt": Part(("tensorrt",), options={"fp16": True, "flow_backend": "tensorrt"}),
}


def is_present(need: str) -> bool:
    if need != "a CUDA onnxruntime":
        return importlib.util.find_spec(need) is not None
    if not is_present("onnxruntime"):
        return False
    import onnxruntime

    return "CUDAExecutionProvider" in onnxruntime.get_available_providers()


def benchmark(folder: Path, device: str, options: dict[str, Any], streams: list[int]) -> None:
    """Print a line of JSON after loading and after each run, so that a part that is stopped keeps what it had."""
    import torch

    from cosyvoice import AutoModel, Voice
    from cosyvoice.cli.bench import has_failures, summarise, warm_up
    from cosyvoice.cli.load import Library, Plan, run_load
    from cosyvoice.voices.voice import VoicePrompt

    warnings.filterwarnings("ignore", "Speech for .* was cut at the length limit")
    started, seeded = time.perf_counter(), torch.Generator().manual_seed(0)
    with AutoModel(folder, device=device, **options) as tts:
        status = tts.status()
        print(json.dumps({"load_seconds": time.perf_counter() - started, "lm": status.lm, "backend": status.backend}))
        # Seeded, since cloning would need PyAV and kaldi-native-fbank.
        features = tts._family.prompt_features
        tokens = torch.randint(features.speech_vocab, (_PROMPT_TOKENS,), generator=seeded).tolist()
        mel = torch.randn(2 * _PROMPT_TOKENS, features.mel.bins, generator=seeded) - 5
        prompt = VoicePrompt(torch.randn(features.speaker_size, generator=seeded), tuple(tokens), mel)
        target, voices = Library(tts), [Voice(prompt, "A prompt of three and a half seconds.")]
        warm_up(target, _TEXTS[0], voices)
        for count in streams:
            summary = summarise(run_load(target, Plan(count, _TEXTS, max(2 * count, len(_TEXTS)), 120, voices)))
            if tts._engine.options.device.type == "cuda":
                summary["card_peak_mib"] = torch.cuda.max_memory_reserved() >> 20
            print(json.dumps(summary), flush=True)
            if has_failures(summary):
                sys.exit(1)


def run_part(name: str, args: argparse.Namespace) -> dict[str, Any]:
    part = PARTS[name]
    if missing := [need for need in part.needs if not is_present(need)]:
        return {"result": "skipped", "missing": missing}
    if part.tests:
        chosen = ["gpu", "-k", part.tests, "tests/test_gpu.py"] if name != "kernels" else ["compilers", part.tests]
        command = ["-m", "pytest", "-q", "-rfEs", "--tb=short", "-m", *chosen]
    else:
        call = f"Path({str(_seeded(args))!r}), {args.device!r}, {part.options!r}, {args.streams!r}"
        command = ["-c", f"from tools.gpu_check import *; benchmark({call})"]
    started = time.perf_counter()
    with tempfile.TemporaryFile("w+", encoding="utf-8", errors="replace") as log:
        try:
            code = subprocess.run(
                [sys.executable, "-u", *command],
                cwd=ROOT,
                env=os.environ | {"COSYVOICE_TEST_DEVICE": args.device},
                stdout=log,
                stderr=log,
                timeout=_PART_SECONDS,
            ).returncode
            result = "failed" if code else "passed"
        except subprocess.TimeoutExpired:
            result = "stopped"
        log.seek(0)
        lines = log.read().splitlines()
    return {
        "result": result,
        "seconds": round(time.perf_counter() - started),
        "figures": [json.loads(line) for line in lines if line.startswith('{"') and not part.tests],
        "output": [line for line in lines if not line.startswith('{"')][-200:],
    }


def _seeded(args: argparse.Namespace) -> Path:
    from tools.seeded.make_checkpoint import make

    if not (folder := args.work / args.size).exists():
        args.work.mkdir(parents=True, exist_ok=True)
        make(args.size, partial := Path(tempfile.mkdtemp(dir=args.work)), sampled=True, endless=True)
        partial.rename(folder)
    return folder.resolve()


def _machine(device: str) -> dict[str, Any]:
    import torch

    optional = ["vllm", "tensorrt", "triton", "a CUDA onnxruntime", "av", "kaldi_native_fbank"]
    return {
        "device": torch.cuda.get_device_name(device) if device.startswith("cuda") else platform.machine(),
        "python": platform.python_version(),
        "torch": torch.__version__,
        "missing": [need for need in optional if not is_present(need)],
    }


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--size", default="full", choices=["full", "full3", "small", "small3"])
    parser.add_argument("--device", default="cuda", help='"cpu" tries the tool itself')
    parser.add_argument("--parts", nargs="+", default=list(PARTS), choices=PARTS)
    parser.add_argument("--streams", nargs="+", type=int, default=[1, 16, 64])
    parser.add_argument("--work", type=Path, default=Path(tempfile.gettempdir(), "cosyvoice-gpu-check"))
    parser.add_argument("--report", type=Path, default=Path("gpu-report.json"))
    args = parser.parse_args(argv)
    os.environ.update(ORT_DISABLE_TELEMETRY="1", HF_HUB_OFFLINE="1")
    import torch

    if args.device.startswith("cuda") and not torch.cuda.is_available():
        parser.error("torch sees no CUDA GPU")
    report = json.loads(args.report.read_text()) if args.report.exists() else {}
    report["machine"], failed = _machine(args.device), False
    for name in args.parts:
        report[f"{name} ({args.size})"] = found = run_part(name, args)
        args.report.write_text(json.dumps(report, indent=1))
        print(f"{name}: {found['result']}", *found.get("missing", []), sep=", ", flush=True)
        print(*map(json.dumps, found.get("figures", [])), *found.get("output", [])[-30:], sep="\n", flush=True)
        failed |= found["result"] in ("failed", "stopped")
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())

"""Opening an ONNX file with onnxruntime, silently and with its telemetry off."""

from pathlib import Path
from typing import Any

import torch

from cosyvoice._environment import environment_defaults


def open_session(path: Path, device: torch.device, *, stream: int = 0) -> Any:
    """onnxruntime falls back to the CPU without a word; `runs_on_cuda` tells."""
    # The variable is read on import, and the switch below comes too late for the first event.
    with environment_defaults({"ORT_DISABLE_TELEMETRY": "1"}):
        import onnxruntime

        onnxruntime.disable_telemetry_events()
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 3
        options.intra_op_num_threads = torch.get_num_threads()
        options.add_session_config_entry("session.force_spinning_stop", "1")  # or idle threads fight PyTorch's
        providers: list[Any] = ["CPUExecutionProvider"]
        if device.type == "cuda" and "CUDAExecutionProvider" in onnxruntime.get_available_providers():
            # An exhaustive search would run again for every new length.
            cuda = {"device_id": str(device.index), "cudnn_conv_algo_search": "HEURISTIC"}
            if stream:
                cuda["user_compute_stream"] = str(stream)
            providers.insert(0, ("CUDAExecutionProvider", cuda))
        return onnxruntime.InferenceSession(str(path), options, providers=providers)


def runs_on_cuda(session: Any) -> bool:
    return "CUDAExecutionProvider" in session.get_providers()

"""Where onnxruntime, left to itself, gives a wrong result or takes another device."""

import numpy as np
import onnx
import pytest
import torch

from cosyvoice import CosyVoiceWarning, check_installation
from cosyvoice.runners.onnx_session import open_session
from cosyvoice.voices import prompt_encoder

# As CAM++ is exported.
POOLING = """
<ir_version: 8, opset_import: ["": 14]> pooling (float[1, 1, n] x) => (float[1, 1, m] y)
<int64[6] pads = {0, 0, 0, 0, 0, 0}> {
    padded = Pad(x, pads)
    y = AveragePool<ceil_mode = 1, kernel_shape = [100], pads = [0, 0], strides = [100]>(padded)
}"""
without_a_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="CUDA must fail to start")


def test_a_last_short_window_is_averaged_rightly(tmp_path):
    """`test_lower_bounds` runs this on a release whose optimizer gets it wrong."""
    onnx.save(onnx.parser.parse_model(POOLING), tmp_path / "pooling.onnx")
    session = open_session(tmp_path / "pooling.onnx", torch.device("cpu"))
    assert session.run(None, {"x": np.ones((1, 1, 130), np.float32)})[0].tolist() == [[[1, 1]]]


@without_a_gpu
def test_cuda_that_does_not_start_is_a_warning_and_nothing_is_printed(family, capfd):
    with pytest.warns(CosyVoiceWarning, match="Cloning runs on the CPU"):
        (encoder := prompt_encoder.PromptEncoder(family, torch.device("cuda", 0))).load()
    assert capfd.readouterr().out == ""
    encoder.unload()


@without_a_gpu
def test_the_doctor_tries_cuda(monkeypatch, capfd):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr("cosyvoice.api.installation._installed", {"onnxruntime-gpu": "1.32"}.get)
    assert [finding for finding in check_installation() if finding.startswith("Cloning will run on the CPU")]
    assert capfd.readouterr().out == ""

import pytest
import torch

from cosyvoice.models.registry import open_folder
from tools.build_tensorrt import build_all

pytestmark = pytest.mark.compilers


@pytest.mark.parametrize(("size", "dtype"), [("small", torch.float32), ("small3", torch.float16)], ids=str)
def test_small_graphs_build(request, size, dtype):
    built = list(build_all(open_folder(request.getfixturevalue(f"{size}_model")), dtype))
    assert [one["graph"] for one in built if one["plan_mb"] and one["activations_mb"]] == ["estimator", "vocoder"]

import pytest
import torch

from tools import count_launches
from tools.count_launches import META, CountedGraphs, counting

pytestmark = pytest.mark.compilers


@pytest.mark.parametrize("model", ["full", "full3"])
def test_the_published_sizes_keep_their_budgets(model):
    assert count_launches.main(["--model", model, "--streams", "1", "64", "--seconds", "30"]) == 0


def test_over_a_budget_is_a_failure(monkeypatch, capsys):
    monkeypatch.setattr(count_launches, "KERNEL_BUDGETS", {"small": {"estimator": 20}})
    assert count_launches.main(["--streams", "1", "--seconds", "2"]) == 1
    assert "OVER: estimator" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("region", "is_captured"),
    [
        (lambda x, call, tables: x * 2 + tables[0], True),
        (lambda x, call, tables: x * call + tables[0], False),
        (lambda x, call, tables: x * 2 + tables[call], False),
        (lambda x, call, tables: x * 2 + tables[0][: 1 + 2 * call], False),
        (lambda x, call, tables: x * 2 + torch.ones(3).to(META), False),
        (lambda x, call, tables: x * 2 + x.cpu().sum(), False),
    ],
    ids=["repeats", "another number", "another buffer", "another shape", "a copy from the host", "a sync"],
)
def test_only_a_region_that_repeats_counts_as_captured(region, is_captured):
    tables = [torch.empty(3, device=META) for _ in range(2)]
    with counting() as launches:
        graphs = CountedGraphs(launches)
        for call in range(2):
            launches.counts.clear()
            graphs(("key",), lambda inputs, call=call: (region(*inputs, call, tables),), [torch.zeros(3)])
    assert (launches.counts["outside"] == 3) == is_captured  # a copy in, the replay, and a copy out

"""A stored cell finds its worker from its spec."""

from pathlib import Path

from veribench.benchmarks.backends import BACKENDS
from veribench.utils.commands.recorder import RunStore
from veribench.utils.options.request import Request
from veribench.utils.planning.plan import make_plan
from veribench.utils.results import read_run

import numpy as np
import pytest

from onnx_graphs import relu, tensor


@pytest.mark.model
def test_a_run_resumes_though_its_cells_name_modules_that_are_gone(bench):
    relu("relu.onnx", tensor("x", ["batch", 4]))
    np.savez("rows.npz", x=np.random.default_rng(0).standard_normal((20, 4), "float32"))
    plan = make_plan(Request(model="relu.onnx", data="rows.npz", rounds=1, iterations=3), BACKENDS)
    (planned,) = plan.cells
    for cell in (planned, planned.reference):
        cell.module, cell.imports = "veribench.gone.forward", ["veribench.gone.session", "veribench.gone.forward"]
    with RunStore.create(Path("benchmark_results"), plan) as store:
        pass
    assert "veribench.gone.forward" in store.path.read_text(encoding="utf-8")

    bench("--resume", store.run.run_id)

    assert [result.status for result in read_run(store.path).results] == ["PASS"]

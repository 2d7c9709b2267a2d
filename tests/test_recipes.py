"""The recipes of the docs work: for a workload, a precision, an option and an axis. Each edits only the files named."""

import json
import os
import re
import shutil
import subprocess
import sys

import numpy as np
import onnxruntime
import pytest

from helpers import BRIEF, ROOT, check

NEW_LINES = {
    "core/schema/options.py": (
        "    power: Annotated",
        '    nap_ms: Annotated[int | None, Option("--nap", "MS", "a toy", non_negative_int, Count)] = None\n'
        '    cuda_cache: Annotated[str | None, Option("--cuda-cache", "NAME", "a toy", scope="opt_in")] = None\n',
    ),
    "core/schema/axes.py": (
        "    options_name: Annotated",
        '    streams: Annotated[int | None, Axis("--streams", "N", "a toy", positive_int, PositiveInt)] = None\n',
    ),
    "benchmarks/pytorch/backend.py": ("    by_default = True", '    axes = axes | {"cuda_cache", "streams"}\n'),
}
SCRIPT = """
from veribench.core.harness import InferenceHarness, build_base_parser, run_main

class Napper(InferenceHarness):
    def load_model(self): return None
    def prepare_inputs(self): return 1.0
    def run_step(self, model, inputs): return inputs
    def validate_result(self, model, inputs, output, v): v.expect_equal("nap", self.spec.nap_ms, 7)

if __name__ == "__main__":
    run_main(Napper, build_base_parser("napper"))
"""
RESNET = ["--model", "resnet18", "--weights", "random", "--device", "cpu", "--batch_size", "1", "--dry-run", "--json"]
EXAMPLE = ROOT / "docs" / "examples" / "smoothing"
SMOOTHER = ["--model", "smoother-small", "--device", "cpu", "--batch_size", "2", "--threads", "1", *BRIEF]


def code_in_the_guide(language):
    """Return the guide's one code block in that language, so that what is tested is what a reader copies."""
    guide = (ROOT / "docs" / "development.md").read_text(encoding="utf-8")
    (block,) = re.findall(rf"```{language}\n(.*?)```", guide, re.DOTALL)
    return block


def insert(file, anchor, lines):
    text = file.read_text(encoding="utf-8")
    assert text.count(anchor) == 1
    file.write_text(text.replace(anchor, lines + anchor), encoding="utf-8")


@pytest.fixture
def package(tmp_path):
    """Return a copy of the package, which a test may edit."""
    package = tmp_path / "copy" / "veribench"
    for folder in ("benchmarks", "core", "utils", "data"):
        shutil.copytree(ROOT / folder, package / folder)
    for file in ROOT.glob("*.py"):
        shutil.copy(file, package)
    return package


@pytest.fixture
def run_copy(package, tmp_path):
    """Return a function that runs Python against the copy."""
    env = os.environ | {"PYTHONPATH": str(package.parent)}
    return lambda *words: subprocess.run(
        [sys.executable, *words], env=env, capture_output=True, text=True, cwd=tmp_path
    )


@pytest.fixture
def python(package, run_copy):
    """Return a function that runs Python against a copy that has a new option and a new axis."""
    for name, (anchor, lines) in NEW_LINES.items():
        insert(package / name, anchor, lines)
    return run_copy


@pytest.mark.model
def test_a_workload_from_another_package_runs_on_every_runtime_and_is_scored_and_exported(bench, tmp_path):
    source, site = shutil.copytree(EXAMPLE, tmp_path / "source"), tmp_path / "site"
    pip = [sys.executable, "-m", "pip", "install", "--no-build-isolation", "--no-deps", "--no-index", "--target"]
    subprocess.run([*pip, site, source], check=True, capture_output=True)
    signals = np.random.default_rng(1).normal(size=(20, 1, 64)).astype(np.float32)
    np.savez(tmp_path / "signals.npz", signal=signals)
    words = [*SMOOTHER, "--script-args", "--length 64 --window 4"]

    outcome = bench(*words, "--framework", "pytorch", "onnx", "openvino", env={"PYTHONPATH": site})
    assert outcome.statuses == ["PASS"] * 3, outcome.out
    assert all(check(result, "moving_average")["passed"] for result in outcome.results)

    outcome = bench(*words, "--framework", "onnx", "--data", "signals.npz", "--export", "out", env={"PYTHONPATH": site})
    assert (outcome.code, outcome.result["quality"]["samples"]) == (0, 20), outcome.out + outcome.err
    session = onnxruntime.InferenceSession(tmp_path / "out" / "model.onnx", providers=["CPUExecutionProvider"])
    expected = np.lib.stride_tricks.sliding_window_view(signals, 4, axis=-1).mean(-1)
    np.testing.assert_allclose(session.run(None, {"signal": signals})[0], expected, atol=1e-5)

    task = site / "veribench_smoothing" / "task.py"
    task.write_text(task.read_text().replace("layer.weight, 1 / window", "layer.weight, 2 / window"))
    outcome = bench(*words, "--framework", "pytorch", env={"PYTHONPATH": site})
    assert (outcome.result["status"], check(outcome.result, "moving_average")["passed"]) == ("FAIL", False)


@pytest.mark.model
def test_a_built_in_workload_takes_two_edits_and_so_does_a_precision(package, run_copy, tmp_path):
    shutil.copy(EXAMPLE / "veribench_smoothing" / "task.py", package / "benchmarks" / "workloads" / "smoothing.py")
    insert(package / "data" / "registry.toml", "[workloads.detection]", code_in_the_guide("toml"))
    entry, function = code_in_the_guide("python").split("\n\n")
    cast_only = '    "fp64": Precision("fp64", "fp64", 0.001),\n'
    unconverted = '    "int3": Precision("fp32", "fp32", 0.25, is_quantized=True),\n'
    insert(package / "core/common/precision.py", '    "mixed": Precision', f"{entry}\n{cast_only}{unconverted}")
    conversions = package / "benchmarks" / "pytorch" / "conversions.py"
    insert(conversions, "def _to_int8(", function)
    insert(conversions, '    "int8": _to_int8,', '    "int6_weights": _to_int6_weights,\n')
    # With weights that differ, rounding them has an effect to find.
    insert(
        package / "benchmarks/workloads/smoothing.py",
        "        return torch.nn",
        "        layer.weight.data[..., 0] *= 0.95\n",
    )

    words = ["--precision", "int6_weights", "fp64", "int3", "--framework", "pytorch", "onnx", "--json"]
    run = run_copy("-m", "veribench.benchmark", *SMOOTHER, *words)
    results = {(each["framework"], each["precision"]): each for each in json.loads(run.stdout)["results"]}
    rounded, double = results["pytorch", "int6_weights"], results["pytorch", "fp64"]
    assert (rounded["status"], rounded["ran"]["precision"]) == ("PASS", "int6_weights"), rounded["reason"]
    assert 1e-3 < rounded["metrics"]["parity_relative_error"] < 1e-2  # one weight in five moves from 0.95 to 29/31
    assert (double["status"], double["ran"]["precision_shares"]) == ("PASS", {"fp64": 1.0}), double["reason"]
    assert results["pytorch", "int3"]["reason"] == "PyTorch has no conversion to int3"
    assert results["onnx", "int6_weights"]["reason"].startswith("int6_weights is for PyTorch")

    export = run_copy("-m", "veribench.benchmark", *SMOOTHER, *words[:2], "--framework", "pytorch", "--export", "out")
    assert export.returncode != 0
    assert "quantized" in export.stdout + export.stderr
    assert not (tmp_path / "out" / "README.md").exists()


def test_a_new_option_reaches_the_worker_and_the_reproduce_command(python, tmp_path):
    (tmp_path / "napper.py").write_text(SCRIPT)
    run = python("-m", "veribench.benchmark", "--script", "napper.py", "--nap", "7", *BRIEF)
    assert run.returncode == 0, run.stdout + run.stderr
    code = "from veribench import api; print(*api.load().results[0].spec.as_flags())"
    assert "--nap 7" in python("-c", code).stdout


def test_a_backend_opts_in_to_a_new_option_and_a_new_axis(python, tmp_path):
    (tmp_path / "new.yaml").write_text("cuda_cache: 1.10\nstreams: 1, 2")
    plan = python("-m", "veribench.benchmark", "--config", "new.yaml", "--framework", "pytorch", *RESNET)
    cells = json.loads(plan.stdout)["cells"]
    found = [(cell["id"].rpartition("/")[2], cell["spec"]["cuda_cache"]) for cell in cells]
    assert found == [("streams=1", "1.10"), ("streams=2", "1.10")]
    refused = python("-m", "veribench.benchmark", "--cuda-cache", "a", "--framework", "onnx", *RESNET)
    assert (refused.returncode, "--cuda-cache applies to no cell" in refused.stderr) == (2, True)

"""The recipes of the docs work: for a workload, a precision, an option and an axis. Each edits only the files named."""

import json
import os
import re
import shutil
import subprocess
import sys

from veribench.benchmarks.task import Validator
from veribench.core.common.errors import Failure
from veribench.core.schema import Spec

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


@pytest.fixture
def task_file(package):
    """Add the example as a built-in workload, by the guide's two edits, and return its module."""
    insert(package / "data" / "registry.toml", "[workloads.detection]", code_in_the_guide("toml"))
    return shutil.copy(EXAMPLE / "veribench_smoothing" / "task.py", package / "benchmarks/workloads/smoothing.py")


@pytest.mark.model
def test_a_new_precision_is_one_entry_and_a_conversion_in_each_runtime(package, task_file, run_copy, tmp_path):
    entry, for_torch, for_onnx = code_in_the_guide("python").split("\n\n", 2)
    others = """
    "fp64": Precision("fp64", "fp64", 0.001),
    "unconverted": Precision("fp32", "fp32", 0.25, is_quantized=True),
    "undeclared": Precision("fp32", "fp32", 0.25),
    "without_recipe": Precision("fp32", "int8", 0.25, is_quantized=True),
"""
    insert(package / "core/common/precision.py", '    "mixed": Precision', entry + others)
    names = ["int6_weights", "undeclared", "without_recipe"]
    for folder, function in {"pytorch": for_torch, "onnx": for_onnx}.items():
        conversions = package / "benchmarks" / folder / "conversions.py"
        insert(conversions, "def _to_int8_dynamic(", f"{function}\n")
        insert(
            conversions,
            '    "int8_dynamic": _to_int8_dynamic,',
            "".join(f'    "{name}": _to_int6_weights,\n' for name in names),
        )
    insert(package / "benchmarks/onnx/backend.py", '"fp32", "tf32"', f"*{names}, ")
    # One weight in five is 0.95 of the others, and is rounded to 29/31 of them.
    insert(task_file, "        return torch.nn", "        layer.weight.data[..., 0] *= 0.95\n")

    def measure(*words):
        run = run_copy("-m", "veribench.benchmark", *SMOOTHER, "--json", *words)
        return {(each["framework"], each["precision"]): each for each in json.loads(run.stdout)["results"]}

    results = measure("--precision", "int6_weights", "fp64", "unconverted", "undeclared")
    for framework in ("pytorch", "onnx"):
        rounded = results[framework, "int6_weights"]
        assert (rounded["status"], rounded["ran"]["precision"]) == ("PASS", "int6_weights"), rounded["reason"]
        assert rounded["metrics"]["parity_relative_error"] == pytest.approx((0.95 - 29 / 31) / 4.95, rel=0.05)
        assert "needs is_quantized=True" in results[framework, "undeclared"]["reason"]
    assert results["pytorch", "fp64"]["ran"]["precision_shares"] == {"fp64": 1.0}
    assert results["pytorch", "unconverted"]["reason"] == "PyTorch has no conversion to unconverted"
    assert results["onnx", "fp64"]["reason"].startswith("fp64 is for PyTorch")

    # An edited conversion is not answered from the cache, and neither model is exported without data.
    conversions.write_text(conversions.read_text().replace("float32(31)", "float32(7)"))
    results = measure("--framework", "onnx", "--precision", "int6_weights", "without_recipe", "--export", "out")
    for result in results.values():
        assert result["metrics"]["parity_relative_error"] == pytest.approx(0.05 / 4.95, rel=0.05)
    assert not (tmp_path / "out" / "model.onnx").exists()


@pytest.mark.parametrize(
    ("right", "wrong", "message"),
    [
        ("return torch.nn.Sequential(layer)", "pass", "Smoothing.build must return a torch.nn.Module, not NoneType"),
        ("float32)}, {}", "float32)}", "Smoothing.make_inputs must return two dicts"),
        (".astype(np.float32)", "", "gives signal as float64"),
        ("(rows, 1, length)", "(rows + 1, 1, length)", "must give signal as a NumPy array with 2 rows"),
        ('v.expect("moving_average", error < 0.05,', "return (error < 0.05,", "Smoothing.check must call v.expect"),
        (
            "return torch.nn.Sequential(layer)",
            "layer.forward = lambda gain, signal: signal; return layer",
            "order of forward's arguments: gain, signal",
        ),
    ],
)
@pytest.mark.model
def test_a_mistake_in_a_task_is_named(right, wrong, message):
    source = (EXAMPLE / "veribench_smoothing" / "task.py").read_text(encoding="utf-8")
    assert source.count(right) == 1
    if "gain" in wrong:
        source = source.replace("float32)}, {}", 'float32), "gain": np.ones(rows, np.float32)}, {}')
    namespace = {}
    exec(source.replace(right, wrong), namespace)
    state = {"loader": "task", "weights_digest": wrong}  # Tasks with one digest would share a module.
    task = namespace["Smoothing"](Spec(batch_size=2), {"length": 8, "window": 3}, state)
    with pytest.raises(Failure, match=re.escape(message)):
        reference = task.reference.compute()
        task.input_override = reference.inputs
        task.validate(reference.outputs, Validator(), None)


def test_a_mistake_in_a_workloads_declaration_is_named(package, task_file, run_copy):
    insert(package / "data" / "registry.toml", 'summary = "A moving', "optimizable = true\n")
    error = run_copy("-m", "veribench.benchmark", "--list-benchmarks").stderr
    assert "[workloads.smoothing] in data/registry.toml" in error
    assert "no field optimizable. Did you mean optimisable?" in error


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

"""The recipe in docs/development.md for a new option and a new axis, followed in a copy of the package."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from helpers import BRIEF, ROOT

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


@pytest.fixture
def python(tmp_path):
    """Return a function that runs Python against a copy of the package that has the new lines."""
    package = tmp_path / "copy" / "veribench"
    for folder in ("benchmarks", "core", "utils", "data"):
        shutil.copytree(ROOT / folder, package / folder)
    for file in ROOT.glob("*.py"):
        shutil.copy(file, package)
    for name, (anchor, lines) in NEW_LINES.items():
        text = (package / name).read_text(encoding="utf-8")
        assert text.count(anchor) == 1
        (package / name).write_text(text.replace(anchor, lines + anchor), encoding="utf-8")
    env = os.environ | {"PYTHONPATH": str(package.parent)}
    return lambda *words: subprocess.run(
        [sys.executable, *words], env=env, capture_output=True, text=True, cwd=tmp_path
    )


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

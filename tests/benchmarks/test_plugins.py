"""Backends that come from installed plugin packages, both working and broken."""

import textwrap

import numpy as np
import pytest

from helpers import BRIEF, strict_json
from tiny_models import save_product

DECLARATION = """
from veribench.benchmarks.plugin import OnnxBasedBackend

class Slow(OnnxBasedBackend):
    workloads = {"forward": "slow_worker"}
    devices = ("cpu", "abacus")
    device_probe = "slow_worker:devices"
"""
WORKER = """
from veribench.benchmarks.array_harness import ArrayHarness, Clock, Ran, build_base_parser, run_main
from onnx.reference import ReferenceEvaluator

def devices():
    return ["cpu", "abacus"]

class Fixed(Clock):
    name = "abacus"
    def stop(self, started):
        return 500.0

class Slow(ArrayHarness):
    framework = "slow"
    def load(self):
        return ReferenceEvaluator(str(self.model_path))
    def infer(self, model, inputs):
        return [output * (-1 if self.batch_size == 2 else 1) for output in model.run(None, inputs)]
    def make_clock(self):
        return Fixed()
    def observe(self, model, inputs):
        return Ran(precision_shares={"fp32": 1}, device=self.spec.device, evidence="observed")

if __name__ == "__main__":
    run_main(Slow, build_base_parser("slow"))
"""


def install(site, package, entry, source):
    """What pip leaves behind."""
    (info := site / f"{package}-1.0.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {package}\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(f"[veribench.backends]\n{entry}\n")
    (site / f"{package}.py").write_text(textwrap.dedent(source))
    return {"PYTHONPATH": site}


@pytest.fixture
def env(bench):
    env = install(bench.cwd / "site", "slow_plug", "slow = slow_plug:Slow", DECLARATION)
    (bench.cwd / "site" / "slow_worker.py").write_text(WORKER)
    return env


@pytest.mark.model
def test_a_plugins_cells_are_checked_and_ranked_beside_the_built_in_ones(bench, env):
    file = save_product(bench.cwd / "m.onnx", np.eye(16))
    words = ["--framework", "onnx", "slow", "--device", "cpu", "abacus", "abacus:1", "--batch_size", 1, 2]
    outcome = bench("--model", file, *words, *BRIEF, env=env)
    found = {(r["framework"], r["device"], r["batch_size"]): r for r in outcome.results}
    good = found["slow", "abacus", 1]
    assert (good["status"], good["check_level"], good["ran"]["device"]) == ("PASS", "parity", "abacus")
    assert (good["rounds"][0]["clock"], good["metrics"]["throughput"]) == ("abacus", 2)
    assert found["slow", "cpu", 2]["reason"].startswith("check failed: parity (relative error 2,")
    assert found["slow", "abacus:1", 1]["reason"] == "slow finds no device abacus:1 here (found: cpu, abacus)"
    assert found["onnx", "abacus", 1]["reason"] == "ONNX Runtime has no device abacus; it runs on cpu, cuda, mps"
    ranked = outcome.out.partition("m.onnx: ranked")[2].partition("Speed-up is over")[0].partition("\n\n")[0]
    assert [line.split()[2] for line in ranked.splitlines() if line.split()[:1] == ["1"]] == ["onnx", "slow", "slow"]


def test_installing_a_plugin_changes_no_preset(bench, env):
    def frameworks(*words):
        return {cell["framework"] for cell in strict_json(bench(*words, "--dry-run", "--json", env=env).out)["cells"]}

    assert frameworks("--preset", "quick") == {"pytorch", "onnx"}
    assert frameworks("--model", "os:getcwd", "--shape", "B,3", "--framework", "slow") == {"slow"}


BROKEN = {
    "imports": ("import no_such_runtime", "ModuleNotFoundError: No module named 'no_such_runtime'"),
    "exits": ("raise SystemExit('no licence')", "SystemExit: no licence"),
    "wrong": ("class Slow: pass", "is no subclass of Backend"),
    "misspelt": (DECLARATION.replace('"forward"', '"froward"'), "unknown workload 'froward'. Did you mean forward?"),
    "hollow": (DECLARATION.replace('"slow_worker"}', '"nowhere"}'), "it has no module nowhere"),
    "onnx": (DECLARATION, "another backend has that name"),
}


def test_a_broken_plugin_gives_a_warning_that_names_it(bench, env):
    for name, (source, _) in BROKEN.items():
        env = install(bench.cwd / "site", f"{name}_plug", f"{name} = {name}_plug:Slow", source)
    outcome = bench.toy("", env=env)
    outcome.passed()
    for name, (_, cause) in BROKEN.items():
        (line,) = [line for line in outcome.err.splitlines() if f"{name}_plug," in line]
        assert line.startswith(f"warning the plugin {name}, from the package {name}_plug, is broken")
        assert cause in line
    asked = bench("--framework", "imports", env=env)
    assert (asked.code, "no_such_runtime" in asked.err) == (2, True)


def test_a_bug_in_a_plugins_planning_skips_only_its_own_cells(bench, env):
    with (bench.cwd / "site" / "slow_plug.py").open("a") as source:
        source.write("    def skip_reason(self, spec, model, system):\n        return 1 / 0\n")
    words = ["--model", "os:getcwd", "--shape", "B,3", "--framework", "onnx", "slow", "--dry-run", "--json"]
    ours, theirs = strict_json(bench(*words, env=env).out)["cells"]
    assert (ours["status"], theirs["status"]) == ("RUN", "SKIP")
    assert "the plugin slow, from the package slow_plug, is broken (ZeroDivisionError" in theirs["reason"]

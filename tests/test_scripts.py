"""A user's own benchmark, through the matrix and alone."""

import shutil
import subprocess
import sys
import venv
from pathlib import Path

from veribench.utils.models.scripts import inspect_script

import pytest

from helpers import BRIEF, ROOT, TOY, linux_only, strict_json

MLP = ROOT / "docs" / "examples" / "mlp.py"


def test_rounds_are_fresh_processes_and_interleaved(bench):
    outcome = bench.toy("", "--rounds", 3, "--batch_size", 1, 2, "--tag", "first", "--json")
    results = outcome.passed()
    assert len({round_["pid"] for result in results for round_ in result["rounds"]}) == 6
    assert (bench.cwd / "loads").read_text().split() == ["1", "2"] * 3
    assert strict_json(outcome.out) == outcome.run
    assert "left: round 2/3 of" in outcome.err
    for result in results:
        assert [(len(r["warmup_ms"]), len(r["samples_ms"])) for r in result["rounds"]] == [(1, 2)] * 3
        assert (result["use_case"], result["check_level"], result["ran"]) == ("toy", "finite", {})
        metrics = result["metrics"]
        assert metrics["throughput"] == pytest.approx(result["batch_size"] * 1000 / metrics["latency_mean_ms"])
    line = outcome.history[0]
    assert (line["tag"], line["machine"]) == ("first", outcome.run["system"]["machine"])
    assert "samples_ms" not in line["rounds"][0]
    assert line["rounds"][0]["median_ms"] == pytest.approx(sum(results[0]["rounds"][0]["samples_ms"]) / 2)


@linux_only
@pytest.mark.parametrize("isolation", ["fork", "spawn"])
def test_host_memory_is_growth_in_either_isolation(bench, isolation):
    (result,) = bench.toy("--megabytes 200", "--isolation", isolation).passed()
    assert result["rounds"][0]["isolation"] == isolation
    assert result["metrics"]["peak_host_memory_gb"] == pytest.approx(0.2, abs=0.02)


def test_a_script_finds_its_own_utils_and_core(bench):
    folder = bench.cwd / "my project"
    (folder / "core").mkdir(parents=True)
    (folder / "utils.py").write_text("ANSWER = 42")
    (folder / "core" / "__init__.py").write_text("OTHER = 7")
    (folder / "mine.py").write_text(f"import core, utils\nassert utils.ANSWER + core.OTHER == 49\n{TOY.read_text()}")
    assert bench("--script", folder / "mine.py", *BRIEF).passed()[0]["model"] == "mine"


def test_scripts_that_cannot_serve_say_why(bench):
    (bench.cwd / "empty.py").write_text("print('hello')")
    (bench.cwd / "broken.py").write_text("def (:")
    assert "without calling run_main" in bench("--script", "empty.py").result["reason"]
    assert "not valid Python" in bench("--script", "broken.py").err
    assert "Did you mean --fault?" in bench.toy("--fualt nan").result["reason"]


def test_a_script_runs_alone_and_prints_only_json(tmp_path):
    done = subprocess.run(
        [sys.executable, TOY, "--batch-size", "3", "--iterations", "4"], cwd=tmp_path, capture_output=True
    )
    result = strict_json(done.stdout)
    assert (done.returncode, result["status"], result["batch_size"]) == (0, "PASS", 3)
    assert len(result["rounds"][0]["samples_ms"]) == 4


@pytest.mark.model
def test_the_label_is_what_ran_and_not_what_was_asked(bench):
    stubborn = bench.cwd / "stubborn.py"
    stubborn.write_text(MLP.read_text().replace("self.dtype", "torch.float32"))
    words = ["--precision", "bf16", "mixed_bf16", "--device", "cpu", "--threads", 1, "--script-args", "--width 8"]
    outcome = bench("--script", MLP, stubborn, *words, *BRIEF)
    results = outcome.passed()
    assert [result["ran"]["precision"] for result in results] == ["bf16", "mixed_bf16", "fp32", "mixed_bf16"]
    assert "asked for bf16, but bf16 did 0%" in " ".join(results[2]["warnings"])
    assert "fp32 (asked bf16)" in outcome.out
    assert results[0]["ran"]["threads"] == 1
    assert results[0]["metrics"]["parameters"] == 8 * 8 + 8 + 8 * 10 + 10


def test_only_imports_ahead_of_the_users_code_are_preloaded(tmp_path):
    script = tmp_path / "s.py"
    script.write_text('"Doc."\nimport os, numpy\nos.environ["CUDA_VISIBLE_DEVICES"] = "1"\nimport helper')
    (tmp_path / "helper.py").write_text("import torch")
    found = inspect_script(str(script))
    assert (found.imports, found.frameworks) == (["numpy"], ["pytorch"])


@linux_only
def test_a_template_in_doubt_gives_way_to_fresh_interpreters(bench):
    (bench.cwd / "site").mkdir()
    (bench.cwd / "site" / "timm.py").write_text(
        "import threading, time\nthreading.Thread(target=time.sleep, args=(60,), daemon=True).start()"
    )
    (bench.cwd / "s.py").write_text(f"import timm\n{TOY.read_text()}")
    outcome = bench("--script", "s.py", *BRIEF, "--device", "cpu", env={"PYTHONPATH": bench.cwd / "site"})
    assert outcome.passed()[0]["rounds"][0]["isolation"] == "spawn"


@linux_only
def test_another_environment_needs_no_copy_of_veribench(bench):
    other = bench.cwd / "other"
    venv.create(other, symlinks=True)
    assert "-m pip install numpy pydantic" in bench.toy("", "--python", other).result["reason"]
    ours, theirs = Path(pytest.__file__).parent.parent, next(other.glob("lib/*/site-packages"))
    for name in ("numpy", "pydantic", "psutil", "platformdirs", "typing_", "annotated_types"):
        for path in ours.glob(f"{name}*"):
            (theirs / path.name).symlink_to(path)
    outcome = bench.toy("", "--python", other)
    assert outcome.passed()[0]["spec"]["python"] == str(other / "bin" / "python")
    assert "torch" not in outcome.run["system"]["libraries"]


def test_the_wheel_runs_outside_the_checkout(tmp_path):
    source = tmp_path / "source"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "benchmark_results", "*.egg-info", "build"))
    install = ["install", "-q", "--no-deps", "--no-build-isolation", "--target", tmp_path / "site", source]
    subprocess.run([sys.executable, "-m", "pip", *install], check=True)

    def files(root):
        found = (path for name in ("benchmarks", "core", "data", "utils") for path in (root / name).rglob("*.*"))
        return {path.relative_to(root) for path in found if path.suffix not in (".pyc", ".jpg")}

    assert files(tmp_path / "site" / "veribench") == files(source)
    program = (
        "import sys; sys.path.insert(0, 'site'); from veribench import benchmark; "
        "assert 'site' in benchmark.__file__; sys.exit(benchmark.main())"
    )
    subprocess.run([sys.executable, "-c", program, "--script", TOY, *BRIEF], cwd=tmp_path, check=True)
    assert len(list(tmp_path.glob("benchmark_results/run_*"))) >= 3


def test_a_label_that_cannot_be_read_back_is_marked(bench):
    outcome = bench.toy("", "--precision", "fp16", "--device", "cpu")
    assert "fp16 (unverified)" in outcome.out
    assert "applies to no cell" in bench("--script", MLP, "--framework", "onnx").err


def test_the_class_handed_to_run_main_decides_the_mode(tmp_path):
    (tmp_path / "common.py").write_text(
        "class T(TrainingHarness): use_case = 't'\nclass I(InferenceHarness): use_case = 'i'"
    )
    (tmp_path / "s.py").write_text("import common\nclass Mine(common.I): pass\nrun_main(Mine, parser)")
    found = inspect_script(str(tmp_path / "s.py"))
    assert (found.mode, found.use_case) == ("inference", "i")

"""A user's own benchmark script, run through the matrix and on its own."""

import csv
import subprocess
import sys
import venv
from pathlib import Path

from veribench import api
from veribench.core.harness import InferenceHarness
from veribench.utils.models.scripts import inspect_script
from veribench.utils.reports.labels import label_columns

import pytest

from helpers import BRIEF, ROOT, TOY, linux_only, measure_here, strict_json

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
def test_host_memory_is_measured_as_growth_with_fork_and_spawn(bench, isolation):
    (result,) = bench.toy("--megabytes 200", "--isolation", isolation).passed()
    assert result["rounds"][0]["isolation"] == isolation
    assert result["metrics"]["peak_host_memory_gb"] == pytest.approx(0.2, abs=0.02)


def test_a_script_imports_its_own_utils_and_core_modules(bench):
    folder = bench.cwd / "my project"
    (folder / "core").mkdir(parents=True)
    (folder / "utils.py").write_text("ANSWER = 42")
    (folder / "core" / "__init__.py").write_text("OTHER = 7")
    (folder / "mine.py").write_text(f"import core, utils\nassert utils.ANSWER + core.OTHER == 49\n{TOY.read_text()}")
    assert bench("--script", folder / "mine.py", *BRIEF).passed()[0]["model"] == "mine"


def test_a_script_that_cannot_run_says_why(bench):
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
def test_the_precision_label_is_what_ran_and_not_what_was_asked(bench):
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


def test_a_precision_that_cannot_be_observed_is_marked_unverified(bench):
    outcome = bench.toy("", "--precision", "fp16", "--device", "cpu")
    assert "fp16 (unverified)" in outcome.out
    assert "applies to no cell" in bench("--script", MLP, "--framework", "onnx").err


@pytest.mark.parametrize(
    "held", [lambda session: session, lambda session: {"session": session}, lambda session: (1, session)]
)
def test_a_scripts_cuda_session_is_not_labelled_cpu(held):
    class Session:  # a stand-in, since the real provider needs a GPU
        def get_providers(self):
            return ["CUDAExecutionProvider", "CPUExecutionProvider"]

        def get_provider_options(self):
            return {"CUDAExecutionProvider": {"device_id": "1"}}

    class Mine(InferenceHarness):
        prepare_inputs = run_step = lambda *_: 1.0

        def load_model(self):
            return held(Session())

        def validate_result(self, model, inputs, output, v):
            v.expect_finite("finite", output)

    found = measure_here(Mine)
    assert (found.status, label_columns(found)["Device"]) == ("PASS", "cuda:1 (asked cpu, configured)")
    assert "other device: asked for cpu, but this is a figure for cuda:1" in found.warnings


def test_recorded_metrics_are_shown_and_overwrite_nothing(bench):
    records = "v.record('precision', 0.93); v.record('throughput', 7); v.record('top1', 71.5, '%', 'higher')"
    Path("mine.py").write_text(
        TOY.read_text().replace('v.expect_finite("sum", output)', f'v.expect_finite("sum", output); {records}')
    )
    outcome = bench("--script", "mine.py", *BRIEF)
    with outcome.run_file.with_suffix(".csv").open(newline="") as file:
        (row,) = csv.DictReader(file)
    frame = api.dataframe(api.load(outcome.run_file))
    assert (row["precision"], row["recorded_precision"], frame["precision"][0]) == ("fp32", "0.93", "fp32")
    assert (float(row["throughput"]), row["recorded_throughput"]) == (
        pytest.approx(1000 / float(row["latency_mean_ms"])),
        "7",
    )
    assert outcome.result["recorded"] == {"top1": {"unit": "%", "direction": "higher"}}
    assert (row["precision_evidence"], "fp32 (unverified)" in outcome.out) == ("unverified", True)
    for text in (outcome.out, *(outcome.run_file.with_suffix(kind).read_text() for kind in (".md", ".html"))):
        assert [part for part in ("top1 (%)", "71.5", "0.930") if part not in text] == []


def test_only_imports_ahead_of_the_users_code_are_preloaded(tmp_path):
    script = tmp_path / "s.py"
    script.write_text('"Doc."\nimport os, numpy\nos.environ["CUDA_VISIBLE_DEVICES"] = "1"\nimport helper')
    (tmp_path / "helper.py").write_text("import torch")
    found = inspect_script(str(script))
    assert (found.imports, found.frameworks) == (["numpy"], ["pytorch"])


@linux_only
def test_workers_are_spawned_when_an_import_makes_forking_unsafe(bench):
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


def test_the_class_handed_to_run_main_decides_the_mode(tmp_path):
    (tmp_path / "common.py").write_text(
        "class T(TrainingHarness): use_case = 't'\nclass I(InferenceHarness): use_case = 'i'"
    )
    (tmp_path / "s.py").write_text("import common\nclass Mine(common.I): pass\nrun_main(Mine, parser)")
    found = inspect_script(str(tmp_path / "s.py"))
    assert (found.mode, found.use_case) == ("inference", "i")

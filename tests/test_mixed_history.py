"""Every command and dashboard page works on one history that holds real runs of every kind."""

import json
import shutil
from pathlib import Path

from veribench import api, benchmark, compare

import numpy as np
import pytest

import onnx_graphs
from fake_servers import FakeOllama, serving
from helpers import BRIEF, ROOT, SCRIPTS, TOY, Command
from openai_mock import running

pytestmark = [pytest.mark.model, pytest.mark.xdist_group("mixed history")]
TRAINING = """
import torch
from veribench.core.harness import TrainingHarness, build_base_parser, run_main

class Regression(TrainingHarness):
    def load_model(self):
        model = torch.nn.Linear(8, 1)
        self.optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
        return model

    def prepare_inputs(self):
        return torch.randn(16, 8)

    def run_step(self, model, inputs):
        return self.optimize(self.optimizer, lambda: (model(inputs) - 3).square().mean())

run_main(Regression, build_base_parser("training"))
"""


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    """Return the output folder. Each line of its history has six earlier copies, so that steps are looked for."""
    bench = Command(folder := tmp_path_factory.mktemp("mixed"))
    (folder / "train.py").write_text(TRAINING)
    x = onnx_graphs.noise(40, 32)
    np.savez(folder / "val.npz", x=x, label=(x @ onnx_graphs.noise(32, 32)).argmax(axis=1))
    twice = [*BRIEF, "--rounds", 2]
    bench(
        "--model", onnx_graphs.product(str(folder / "m.onnx")), "--data", "val.npz", "--batch_size", 1, *twice
    ).passed()
    bench("--script", "train.py", "--mode", "training", *twice).passed()
    bench("--model", "reduction_ops", "--precision", "fp32", "--device", "cpu", *BRIEF).passed()
    bench("--script", TOY, *twice).passed()
    assert bench("--script", TOY, *BRIEF, "--budget", "latency_p50_ms=0.0000001").statuses == ["FAIL"]
    with serving(FakeOllama()) as server:
        words = ["--model", "tiny:1b", "absent:1b", "--prompt_tokens", 40, "--max_tokens", 9, *twice]
        assert bench(*words, env={"OLLAMA_HOST": server.url}).statuses == ["PASS", "SKIP"]
    with running() as mock:
        words = ["--server", mock.url, "--max_tokens", 4, "--iterations", 4, "--rounds", 2]
        bench(*words, "--concurrency", 2, "--rate", 50).passed()
        bench(*words, "--find-capacity", "--concurrency", 2, "--budget", "ttft_p50_ms=9000").passed()
    side = f"--script '{SCRIPTS / 'scripted.py'}' --warmup 0 --iterations 2"
    assert Command(folder, "compare.py")("--baseline", side, "--candidate", side).code == 0
    history = bench.folder / "history.jsonl"
    lines = list(map(json.loads, history.read_text().splitlines()))
    copies = [
        line | {"run_id": f"{line['run_id']}-{day}", "time": f"2000-01-0{day}T00:00:00+00:00"}
        for day in range(1, 7)
        for line in lines
    ]
    history.write_text("".join(json.dumps(line) + "\n" for line in [*copies, *lines]))
    return bench.folder


def test_every_command_reads_every_kind_of_run(results, capsys):
    folder = shutil.copytree(results, Path("benchmark_results"))
    assert compare.main(["--history"]) == 0
    for metric in ("error_percent", "ttft_p95_ms", "accuracy_percent", "load_s", "capacity_users"):
        assert compare.main(["--history", "--metric", metric]) == 0
    assert benchmark.main(["--list-runs"]) == 0
    for file in sorted(folder.glob("run_*.json")):
        assert benchmark.main(["--report", str(file)]) in (0, 1)
        if "PASS" in {result.status for result in api.load(file).results}:
            assert compare.main([str(file), "--save-baseline", "speed.json"]) == 0
            for form in ("text", "markdown", "html", "json", "junit"):
                assert compare.main(["speed.json", str(file), "--format", form]) == 0
    assert benchmark.main(["--delete-run", "last", "--yes"]) == 0
    said = capsys.readouterr().err
    assert "Skipped" not in said and "error:" not in said


@pytest.mark.parametrize("page", ["fastest", "slower", "machines", "trust"])
def test_every_dashboard_page_shows_every_kind_of_run(results, monkeypatch, page):
    from streamlit.testing.v1 import AppTest

    monkeypatch.setenv("VERIBENCH_RESULTS", str(results))
    monkeypatch.setattr("sys.argv", ["dashboard.py"])
    for use_case in {json.loads(line)["use_case"] for line in (results / "history.jsonl").read_text().splitlines()}:
        app = AppTest.from_file(str(ROOT / "dashboard.py"), default_timeout=120)
        app.query_params.update({"page": page, "use_case": use_case})
        assert not app.run().exception
        assert app.main.children and not any("torn" in each.value or "unknown" in each.value for each in app.warning)

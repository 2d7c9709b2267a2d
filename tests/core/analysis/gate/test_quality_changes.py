"""The gate's verdict on a change in quality between two runs."""

import json

from veribench.core.analysis.gate.stored_runs import GateSettings, compare_runs
from veribench.core.schema.quality import Quality

import numpy as np
import pytest

from helpers import BRIEF
from made_up_runs import NOISY
from onnx_graphs import CLASSIFIER_WEIGHTS, classifier, noise, save_labelled_rows
from simulate import result, run


@pytest.mark.model
def test_quality_is_gated_in_points_and_only_on_the_same_data(bench, compare):
    save_labelled_rows()
    save_labelled_rows("other.npz", rows=2500, order=slice(1500, None))
    for weights, data in [
        (CLASSIFIER_WEIGHTS, "val"),
        (CLASSIFIER_WEIGHTS + noise(5, 32).T / 20, "val"),
        (CLASSIFIER_WEIGHTS + noise(5, 32).T / 20, "other"),
    ]:
        bench("--model", classifier("m.onnx", weights), "--data", f"{data}.npz", "--tag", "run", *BRIEF).passed()
    first, second, third = sorted(bench.folder.glob("run_*.json"), key=lambda path: path.stat().st_mtime_ns)

    def verdict(*words):
        outcome = compare(*words, "--threshold", 100_000, "--format", "json")
        (cell,) = json.loads(outcome.out)["cells"]
        return cell["verdict"] == "quality_lost", outcome.code

    before, after = (
        json.loads(each.read_text())["results"][0]["metrics"]["accuracy_percent"] for each in (first, second)
    )
    assert 1 < before - after < 4
    assert f"{after - before:+.2f} points" in compare(first, second).out
    assert verdict(first, second) == (True, 1)
    assert not verdict(first, second, "--max-quality-loss", 4)[0]
    assert verdict(first, third) == (False, 2)  # with other samples, nothing shows that the quality held


@pytest.mark.model
def test_the_gate_compares_accuracy_on_the_samples_that_both_runs_share(bench, compare):
    x = noise(41, 32)
    labels = (x @ CLASSIFIER_WEIGHTS).argmax(axis=1)
    for name, weights, rows in [
        ("old", CLASSIFIER_WEIGHTS, 40),
        ("same", CLASSIFIER_WEIGHTS, 41),
        ("broken", -CLASSIFIER_WEIGHTS, 41),
    ]:
        np.savez(
            "val.npz", x=x[:rows], label=np.append(labels[:40], (labels[40] + 1) % CLASSIFIER_WEIGHTS.shape[1])[:rows]
        )
        bench("--model", classifier("m.onnx", weights), "--data", "val.npz", "--tag", name, *BRIEF).passed()
    compare("old", "--save-baseline", "speed.json")
    for name, accuracy, code in [("same", 100, 0), ("broken", 0, 1)]:
        outcome = compare("speed.json", name, "--threshold", 100_000, "--strict", "--format", "json")
        (cell,) = json.loads(outcome.out)["cells"]
        (change,) = (each for each in cell["metrics"] if each["metric"] == "accuracy_percent")
        assert (change["baseline"], change["candidate"], outcome.code) == (100, accuracy, code)
        assert "on the 40 samples that both were scored on" in " ".join(cell["notes"])


def test_noisy_timings_do_not_hide_that_the_quality_was_not_compared():
    def scored(data, accuracy):
        quality = Quality(verdict="reference", limit=1, reference="r", data_digest=data)
        return run(result("c", NOISY, quality=quality, metrics={"accuracy_percent": accuracy}))

    comparison = compare_runs(scored("a", 100), scored("b", 48), GateSettings())
    assert (comparison.cells[0].verdict, comparison.exit_code(strict=False)) == ("not_comparable", 2)

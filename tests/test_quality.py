"""Quality on a user's data, from the command line, with small ONNX files."""

import csv
import json
from pathlib import Path

from veribench.core.common.errors import UsageError
from veribench.core.common.notices import WarningKind

import numpy as np
import onnxruntime
import pytest

import onnx_graphs
from helpers import BRIEF, check, plan
from onnx_graphs import node, noise, tensor

WEIGHTS = noise(32, 5)


def classifier(name, weights=WEIGHTS):
    nodes = [node("MatMul", ["x", "w"], ["y"], name="head")]
    return onnx_graphs.save(name, nodes, [tensor("x", ["batch", 32])], [tensor("y", ["batch", 5])], w=weights)


def labelled(name="val.npz", rows=1500, order=slice(None)):
    """A tenth of the labels are wrong. Returns the rows, and their labels."""
    x = np.random.default_rng(1).standard_normal((rows, 32), np.float32)
    labels = ((x @ WEIGHTS).argmax(1) + (np.arange(rows) % 10 == 0)) % 5
    np.savez(name, x=x[order], label=labels[order])
    return x, labels


@pytest.mark.model
def test_files_made_elsewhere_are_ranked_against_the_reference(bench, compare):
    x, labels = labelled()
    near, far = WEIGHTS + noise(5, 32).T / 1000, WEIGHTS + noise(5, 32).T / 2
    words = ["--model", classifier("near.onnx", near), classifier("far.onnx", far), "--reference", classifier("m.onnx")]
    outcome = bench(*words, "--data", "val.npz", "--batch_size", 1, 7, *BRIEF)
    results = {(result["model"], result["batch_size"]): result for result in outcome.results}
    for name, weights, verdict in [("m", WEIGHTS, "reference"), ("near", near, "kept"), ("far", far, "lost")]:
        for result in (results[f"{name}.onnx", batch] for batch in (1, 7)):
            assert result["metrics"]["accuracy_percent"] == pytest.approx(
                100 * ((x @ weights).argmax(1) == labels).mean()
            )
            assert (result["quality"]["verdict"], result["quality"]["samples"]) == (verdict, 1500)
            assert (result["status"], result.get("fault")) == (
                ("FAIL", "quality lost") if name == "far" else ("PASS", None)
            )
    assert outcome.code == 1
    assert outcome.err.count("scoring 0 of") == 3  # and not for each batch size

    ranking = outcome.out.partition("ranked by median speed")[2].partition("Speed-up is over")[0].strip().splitlines()
    assert [line.split()[1:3] for line in ranking[-2:]] == [["rejected", "far.onnx"]] * 2
    assert "Quality against speed" in outcome.run_file.with_suffix(".html").read_text()
    rows = csv.DictReader(outcome.run_file.with_suffix(".csv").open())
    assert {row["quality_verdict"] for row in rows} == {"reference", "kept", "lost"}

    again = bench(*words, "--data", "val.npz", "--max-quality-loss", 50, *BRIEF)
    assert (again.statuses, "scoring" in again.err) == (["PASS"] * 3, False)


@pytest.mark.model
def test_int8_is_calibrated_on_other_rows_whatever_their_order(bench, monkeypatch):
    found = []
    for order in (slice(None), np.random.default_rng(0).permutation(400)):
        labelled(rows=400, order=order)
        words = ["--model", classifier("m.onnx"), "--data", "val.npz", "--precision", "int8", *BRIEF]
        outcome = bench(*words, env={"VERIBENCH_CACHE": Path(f"cache{len(found)}").absolute()})
        found.append(outcome.result)
    first, second = found
    assert (first["quality"], first["quality"]["samples"]) == (second["quality"], 360)
    assert first["recipe"]["calibrated_on"] == "40 samples of val.npz, kept out of the scoring"
    assert "on 40 samples of val.npz, kept out" in outcome.run_file.with_suffix(".md").read_text()
    assert first["quality"]["verdict"] == "undecided"
    assert f"about {first['quality']['samples_needed']:,} samples would decide it" in outcome.out
    x, labels = labelled(rows=400)
    own = onnxruntime.InferenceSession(first["model_file"]).run(None, {"x": x})[0].argmax(1)
    assert first["metrics"]["accuracy_percent"] == pytest.approx(100 * (own == labels).mean(), abs=2.5)


@pytest.mark.model
def test_without_data_every_row_of_a_lossy_cell_counts(bench):
    """The first rows calibrate, and the others lie far outside their range."""
    rows = noise(500, 32) * np.where(np.arange(500) < 300, 1, 20)[:, None].astype(np.float32)
    np.save("wide.npy", rows)
    words = ["--model", onnx_graphs.product("m.onnx"), "--precision", "int8", *BRIEF]
    result = bench(*words, "--set", "inputs.x.file=wide.npy").result
    assert (result["status"], result["metrics"]["parity_rows"]) == ("FAIL", 500)
    assert check(result, "parity")["detail"].startswith("over 500 distinct rows, 200 past the bound")
    for result in bench(*words, "--batch_size", 1, 3).passed():
        assert check(result, "parity")["detail"].startswith("over 64 distinct rows, 0 past")


@pytest.mark.model
def test_without_data_a_file_must_still_match_the_reference(bench):
    words = [
        "--model",
        classifier("same.onnx"),
        classifier("other.onnx", -WEIGHTS),
        "--reference",
        classifier("m.onnx"),
    ]
    results = {result["model"]: result for result in bench(*words, *BRIEF).results}
    assert [results[f"{name}.onnx"]["status"] for name in ("m", "same", "other")] == ["PASS", "PASS", "FAIL"]
    assert "parity_with_reference" in results["other.onnx"]["reason"]


@pytest.mark.model
def test_a_recipe_is_followed_and_is_other_work(bench):
    nodes = [node("MatMul", ["x", "w"], ["h"], name="body"), node("MatMul", ["h", "v"], ["y"], name="head")]
    onnx_graphs.save("m.onnx", nodes, [tensor("x", ["batch", 32])], w=noise(32, 48), v=noise(48, 16))
    sets = {
        "usual": {},
        "coarse": {"per_channel": False, "calibration_method": "percentile"},
        "headless": {"exclude_operators": ["head"], "calibration_method": "entropy"},
        "misspelt": {"exclude_operators": ["haed"]},
    }
    words = ["--model", "m.onnx", "--precision", "int8", "--set", f"runtime_options={json.dumps(sets)}", *BRIEF]
    results = {result["spec"]["options_name"]: result for result in bench(*words).results}
    assert "Did you mean head?" in results.pop("misspelt")["reason"]

    def scales(result):
        import onnx

        constants = onnx.load(result["model_file"]).graph.initializer
        return {each.name: int(np.prod(each.dims)) for each in constants if each.name in ("w_scale", "v_scale")}

    assert {name: scales(result) for name, result in results.items()} == {
        "usual": {"w_scale": 48, "v_scale": 16},
        "coarse": {"w_scale": 1, "v_scale": 1},
        "headless": {"w_scale": 48},
    }
    assert results["coarse"]["recipe"]["calibration_method"] == "percentile"
    assert len({result["workload"] for result in results.values()}) == 3


def test_a_recipe_makes_no_second_fp32_cell():
    words = [
        "--precision",
        "fp32",
        "int8",
        "--set",
        "runtime_options={a: {per_channel: false}, b: {reduce_range: true}}",
    ]
    cells = plan(["--model", onnx_graphs.product("m.onnx"), *words]).cells
    assert sorted(cell.spec.precision for cell in cells) == ["fp32", "int8", "int8"]


@pytest.mark.model
def test_the_gate_counts_points_of_quality_on_the_same_data(bench, compare):
    labelled()
    labelled("other.npz", rows=2500, order=slice(1500, None))
    for weights, data in [
        (WEIGHTS, "val"),
        (WEIGHTS + noise(5, 32).T / 20, "val"),
        (WEIGHTS + noise(5, 32).T / 20, "other"),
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
    labels = (x @ WEIGHTS).argmax(axis=1)
    for name, weights, rows in [("old", WEIGHTS, 40), ("same", WEIGHTS, 41), ("broken", -WEIGHTS, 41)]:
        np.savez("val.npz", x=x[:rows], label=np.append(labels[:40], (labels[40] + 1) % WEIGHTS.shape[1])[:rows])
        bench("--model", classifier("m.onnx", weights), "--data", "val.npz", "--tag", name, *BRIEF).passed()
    compare("old", "--save-baseline", "speed.json")
    for name, accuracy, code in [("same", 100, 0), ("broken", 0, 1)]:
        outcome = compare("speed.json", name, "--threshold", 100_000, "--strict", "--format", "json")
        (cell,) = json.loads(outcome.out)["cells"]
        (change,) = (each for each in cell["metrics"] if each["metric"] == "accuracy_percent")
        assert (change["baseline"], change["candidate"], outcome.code) == (100, accuracy, code)
        assert "on the 40 samples that both were scored on" in " ".join(cell["notes"])


@pytest.mark.model
def test_a_row_with_no_answer_fails_the_cell_by_its_name(bench):
    rows = np.abs(noise(20, 4)) + 1
    rows[13] *= -1
    np.savez("val.npz", x=rows)
    onnx_graphs.save("m.onnx", [node("Sqrt", ["x"], ["y"])], [tensor("x", ["batch", 4])])
    assert (
        "NaN or infinite outputs for 1 sample (row 13)"
        in bench("--model", "m.onnx", "--data", "val.npz", *BRIEF).result["reason"]
    )


@pytest.mark.model
def test_the_batch_may_lie_on_any_axis(bench):
    np.savez("val.npz", x=noise(30, 6, 8))
    words = [
        "--model",
        onnx_graphs.lstm("m.onnx", ["time", "batch", 8]),
        "--framework",
        "onnx",
        "openvino",
        "--batch_size",
        4,
    ]
    _, result = bench(*words, "--data", "val.npz", *BRIEF).passed()
    assert (result["inputs"][0]["shape"], result["inputs"][0]["values_from"]) == ([6, 4, 8], "data")
    assert (result["quality"]["samples"], result["metrics"]["row_error_worst"] < 1e-4) == (30, True)


def with_two_heads(name, factor=1.0):
    """The choice is not first, as in a model that also gives its features."""
    nodes = [
        node("ArgMax", ["logits"], ["label"], axis=1, keepdims=0),
        node("MatMul", ["x", "f"], ["features"]),
    ]
    outputs = [tensor("label", ["batch"], onnx_graphs.INT64), "features", "logits"]
    nodes.insert(0, node("MatMul", ["x", "w"], ["logits"]))
    return onnx_graphs.save(name, nodes, [tensor("x", ["batch", 32])], outputs, w=WEIGHTS, f=noise(32, 12) * factor)


@pytest.mark.model
def test_the_choice_is_found_among_the_outputs_and_the_others_are_judged_too(bench):
    x, labels = labelled()
    models = [with_two_heads("near.onnx", 1.0001), with_two_heads("broken.onnx", -5)]
    outcome = bench("--model", *models, "--reference", with_two_heads("m.onnx"), "--data", "val.npz", *BRIEF)
    results = {result["model"]: result for result in outcome.results}
    for result in results.values():
        assert result["metrics"]["accuracy_percent"] == pytest.approx(100 * ((x @ WEIGHTS).argmax(1) == labels).mean())
    assert [(results[name]["quality"]["verdict"], results[name]["quality"]["measure"]) for name in models] == [
        ("kept", "accuracy_percent"),
        ("lost", "row_loss"),
    ]


def test_answers_under_another_name_are_not_fed_to_the_model():
    np.savez("val.npz", x=noise(9, 32), y=np.arange(9))
    Path("mine.py").write_text("def make(): ...")
    with pytest.raises(UsageError, match="name them `label`"):
        plan("--model mine.py:make --data val.npz")


@pytest.mark.model
def test_one_score_chooses_between_two_labels(bench):
    x = noise(600, 32)
    is_positive = (x @ WEIGHTS[:, 0] > 0) != (np.arange(600) % 10 == 0)
    np.savez("val.npz", x=x, label=is_positive.astype(int))
    for name, last in [("logit.onnx", "Identity"), ("probability.onnx", "Sigmoid")]:
        nodes = [node("MatMul", ["x", "w"], ["h"]), node(last, ["h"], ["y"])]
        onnx_graphs.save(name, nodes, [tensor("x", ["batch", 32])], w=WEIGHTS[:, :1])
    reference, other = bench(
        "--model", "probability.onnx", "--reference", "logit.onnx", "--data", "val.npz", *BRIEF
    ).passed()
    assert reference["metrics"]["accuracy_percent"] == other["metrics"]["accuracy_percent"] == pytest.approx(90)
    assert (other["quality"]["verdict"], other["metrics"]["kl_divergence"] < 1e-5) == ("kept", True)


@pytest.mark.model
def test_int8_that_rounds_every_answer_to_one_value_does_not_pass_unremarked(bench):
    nodes = [node("Gemm", ["x", "w", "kelvins"], ["y"])]
    onnx_graphs.save("m.onnx", nodes, [tensor("x", ["batch", 32])], w=WEIGHTS[:, :1] / 100, kelvins=np.float32([310]))
    np.savez("val.npz", x=noise(500, 32))
    np.save("x.npy", noise(500, 32))
    words = ["--model", "m.onnx", "--precision", "int8", *BRIEF]
    assert bench(*words, "--data", "val.npz").result["quality"]["verdict"] == "lost"
    assert "a constant would do as well" in bench(*words, "--set", "inputs.x.file=x.npy").result["reason"]
    (on_noise,) = bench(*words).passed()
    assert any("a constant would do as well" in warning for warning in on_noise["warnings"])


@pytest.mark.model
def test_an_archive_of_another_type_is_not_cast_in_silence(bench):
    np.savez("halves.npz", x=np.arange(80).reshape(20, 4) + 0.5)
    onnx_graphs.save("whole.onnx", [node("Cast", ["x"], ["y"], to=1)], [tensor("x", ["batch", 4], onnx_graphs.INT64)])
    assert "int64" in bench("--model", "whole.onnx", "--data", "halves.npz", *BRIEF).result["reason"]


def test_copies_of_a_few_rows_are_named():
    np.savez("copies.npz", x=np.tile(noise(5, 32), (100, 1)))
    (cell,) = plan(["--model", classifier("m.onnx"), "--data", "copies.npz", "--precision", "int8"]).cells
    assert cell.warning_of(WarningKind.REPEATED_SAMPLES).startswith("only 5 of 450 differ")
    assert cell.warning_of(WarningKind.CALIBRATED_ON_SCORED_DATA).startswith("450 scored samples")

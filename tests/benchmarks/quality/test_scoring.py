"""Scoring small ONNX models on a user's data, from the command line."""

import csv
from pathlib import Path

import numpy as np
import pytest

import onnx_graphs
from helpers import BRIEF
from onnx_graphs import CLASSIFIER_WEIGHTS, classifier, node, noise, outputs_of, save_labelled_rows, tensor


@pytest.mark.model
def test_other_model_files_are_ranked_against_the_reference(bench, compare):
    x, labels = save_labelled_rows()
    near, far = CLASSIFIER_WEIGHTS + noise(5, 32).T / 1000, CLASSIFIER_WEIGHTS + noise(5, 32).T / 2
    words = ["--model", classifier("near.onnx", near), classifier("far.onnx", far), "--reference", classifier("m.onnx")]
    outcome = bench(*words, "--data", "val.npz", "--batch_size", 1, 7, *BRIEF)
    results = {(result["model"], result["batch_size"]): result for result in outcome.results}
    for name, weights, verdict in [
        ("m", CLASSIFIER_WEIGHTS, "reference"),
        ("near", near, "kept"),
        ("far", far, "lost"),
    ]:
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

    ranking = outcome.out.partition("ranked by median speed")[2].partition("Speed-up is over")[0].strip()
    ranking = ranking.partition("\n\n")[0].splitlines()  # Columns that do not fit follow in a second table.
    assert [line.split()[1:3] for line in ranking[-2:]] == [["rejected", "far.onnx"]] * 2
    assert "Quality against speed" in outcome.run_file.with_suffix(".html").read_text()
    rows = csv.DictReader(outcome.run_file.with_suffix(".csv").open())
    assert {row["quality_verdict"] for row in rows} == {"reference", "kept", "lost"}

    again = bench(*words, "--data", "val.npz", "--max-quality-loss", 50, *BRIEF)
    assert (again.statuses, "scoring" in again.err) == (["PASS"] * 3, False)


@pytest.mark.model
def test_a_sample_with_nan_outputs_fails_the_cell_and_is_named(bench):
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
    return onnx_graphs.save(
        name, nodes, [tensor("x", ["batch", 32])], outputs, w=CLASSIFIER_WEIGHTS, f=noise(32, 12) * factor
    )


@pytest.mark.model
def test_class_scores_are_found_among_several_outputs_and_the_rest_are_compared_too(bench):
    x, labels = save_labelled_rows()
    models = [with_two_heads("near.onnx", 1.0001), with_two_heads("broken.onnx", -5)]
    outcome = bench("--model", *models, "--reference", with_two_heads("m.onnx"), "--data", "val.npz", *BRIEF)
    results = {result["model"]: result for result in outcome.results}
    for result in results.values():
        assert result["metrics"]["accuracy_percent"] == pytest.approx(
            100 * ((x @ CLASSIFIER_WEIGHTS).argmax(1) == labels).mean()
        )
    assert [(results[name]["quality"]["verdict"], results[name]["quality"]["measure"]) for name in models] == [
        ("kept", "accuracy_percent"),
        ("lost", "row_loss"),
    ]


@pytest.mark.model
def test_a_single_score_is_read_as_a_binary_classifier(bench):
    x = noise(600, 32)
    is_positive = (x @ CLASSIFIER_WEIGHTS[:, 0] > 0) != (np.arange(600) % 10 == 0)
    np.savez("val.npz", x=x, label=is_positive.astype(int))
    for name, last in [("logit.onnx", "Identity"), ("probability.onnx", "Sigmoid")]:
        nodes = [node("MatMul", ["x", "w"], ["h"]), node(last, ["h"], ["y"])]
        onnx_graphs.save(name, nodes, [tensor("x", ["batch", 32])], w=CLASSIFIER_WEIGHTS[:, :1])
    reference, other = bench(
        "--model", "probability.onnx", "--reference", "logit.onnx", "--data", "val.npz", *BRIEF
    ).passed()
    assert reference["metrics"]["accuracy_percent"] == other["metrics"]["accuracy_percent"] == pytest.approx(90)
    assert (other["quality"]["verdict"], other["metrics"]["kl_divergence"] < 1e-5) == ("kept", True)


@pytest.mark.model
def test_int8_that_rounds_every_output_to_one_value_fails_or_warns(bench):
    nodes = [node("Gemm", ["x", "w", "kelvins"], ["y"])]
    onnx_graphs.save(
        "m.onnx", nodes, [tensor("x", ["batch", 32])], w=CLASSIFIER_WEIGHTS[:, :1] / 100, kelvins=np.float32([310])
    )
    np.savez("val.npz", x=noise(500, 32))
    np.save("x.npy", noise(500, 32))
    words = ["--model", "m.onnx", "--precision", "int8", *BRIEF]
    assert bench(*words, "--data", "val.npz").result["quality"]["verdict"] == "lost"
    assert "a constant would do as well" in bench(*words, "--set", "inputs.x.file=x.npy").result["reason"]
    (on_noise,) = bench(*words).passed()
    assert any("a constant would do as well" in warning for warning in on_noise["warnings"])


def separable(rows):
    """A classifier in m.onnx, and rows that it gets right by a wide margin."""
    rng = np.random.default_rng(0)
    centres, labels = np.float32(rng.normal(size=(4, 16))), rng.integers(0, 4, rows)
    onnx_graphs.save("m.onnx", [node("MatMul", ["x", "w"], ["y"])], [tensor("x", ["batch", 16])], w=centres.T.copy())
    return np.float32(centres[labels] + 0.2 * rng.normal(size=(rows, 16))), labels


@pytest.mark.model
def test_dynamic_int8_is_scored_at_each_batch_size(bench):
    x, labels = separable(600)
    x[::20] *= 1000
    np.savez("val.npz", x=x, label=labels)
    outcome = bench(
        "--model",
        "m.onnx",
        "--data",
        "val.npz",
        "--precision",
        "int8_dynamic",
        "--batch_size",
        1,
        64,
        "--export",
        "ship",
        *BRIEF,
    )
    with pytest.raises(Exception, match="Got: 64 Expected: 1"):
        outputs_of("ship/model.onnx", x, 64)
    single, large = outcome.results
    assert [(each["quality"]["verdict"], each["quality"]["batch_size"]) for each in outcome.results] == [
        ("kept", 1),
        ("lost", 64),
    ]
    for result, batch in [(single, 1), (large, 64)]:
        accuracy = 100 * (outputs_of(result["model_file"], x, batch).argmax(1) == labels).mean()
        assert result["metrics"]["accuracy_percent"] == pytest.approx(accuracy, abs=0 if batch == 1 else 8)


@pytest.mark.model
def test_a_float_model_that_mixes_its_rows_is_scored_at_each_batch_size(bench):
    x, labels = separable(64)
    np.savez("val.npz", x=x, label=labels)
    onnx_graphs.save("m.onnx", [node("Softmax", ["x"], ["y"], axis=0)], [tensor("x", ["batch", 16])])
    results = bench("--model", "m.onnx", "--data", "val.npz", "--batch_size", 2, 8, *BRIEF).passed()
    assert [each["quality"]["batch_size"] for each in results] == [2, 8]


@pytest.mark.model
def test_duplicates_and_calibration_samples_add_no_evidence(bench):
    x, labels = separable(480)
    np.savez("calibration.npz", x=x[440:])
    for name, rows in {"once": np.arange(20), "copies": np.arange(500) % 20, "many": np.arange(440)}.items():
        np.savez(f"{name}.npz", x=x[rows], label=labels[rows])

    def quality(data, calibration="calibration"):
        words = ["--data", f"{data}.npz", "--calibration", f"{calibration}.npz", "--precision", "int8", *BRIEF]
        return bench("--model", "m.onnx", *words).result["quality"]

    once, copies = quality("once"), quality("copies")
    assert (copies["verdict"], copies["independent_samples"]) == ("undecided", 20)
    assert copies["interval"] == pytest.approx(once["interval"])
    assert (quality("many")["verdict"], quality("many", "many")["verdict"]) == ("kept", "undecided")


@pytest.mark.model
def test_scoring_is_skipped_for_made_up_inputs_training_mode_or_a_guessed_batch_axis(bench):
    np.savez("val.npz", x=noise(20, 6, 8))
    x = tensor("x", ["batch", 6, 8])
    onnx_graphs.save("two.onnx", [node("Add", ["x", "z"], ["y"])], [x, tensor("z", ["batch", 6, 8])])
    onnx_graphs.save(
        "training.onnx", [node("Dropout", ["x", "p", "on"], ["y"])], [x], p=np.float32(0.5), on=np.array(True)
    )
    onnx_graphs.save(
        "along.onnx", [node("CumSum", ["x", "axis"], ["y"])], [tensor("x", [None, 6, 8])], axis=np.int64(0)
    )
    results = bench("--model", "two.onnx", "training.onnx", "along.onnx", "--data", "val.npz", *BRIEF).results
    assert [each["status"] for each in results] == ["SKIP"] * 3
    for result, remedy in zip(results, ["--set inputs.z.value=1", "Call .eval()", "Give --batch-axis"], strict=True):
        assert remedy in result["reason"]
    outcome = bench("--model", "training.onnx", "--export", "ship", *BRIEF)
    assert (outcome.code, "Call .eval()" in outcome.out, Path("ship").exists()) == (1, True, False)


@pytest.mark.model
def test_an_offset_that_all_classes_share_does_not_make_their_scores_the_same(bench):
    nodes = [node("Add", ["h", "offset"], ["y"])]
    onnx_graphs.product("m.onnx", *nodes, offset=np.float32(-3000))
    x = noise(40, 32)
    np.savez("val.npz", x=x, label=(x @ noise(32, 32)).argmax(1))
    result = bench("--model", "m.onnx", "--data", "val.npz", "--precision", "int8_dynamic", *BRIEF).result
    assert (result["quality"]["verdict"], result["quality"].get("same_outputs")) == ("undecided", None)

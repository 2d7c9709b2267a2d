"""Comparing a cell's outputs with the reference's, row by row and in parts of different scale."""

from veribench.core.analysis.quality.output_parts import PartVariation, find_splits, split_into_parts

import numpy as np
import pytest

import onnx_graphs
from helpers import BRIEF, check
from onnx_graphs import CLASSIFIER_WEIGHTS, classifier, detector, node, noise, tensor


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
        classifier("other.onnx", -CLASSIFIER_WEIGHTS),
        "--reference",
        classifier("m.onnx"),
    ]
    results = {result["model"]: result for result in bench(*words, *BRIEF).results}
    assert [results[f"{name}.onnx"]["status"] for name in ("m", "same", "other")] == ["PASS", "PASS", "FAIL"]
    assert "parity_with_reference" in results["other.onnx"]["reason"]


@pytest.mark.model
def test_a_detector_without_its_scores_fails_with_and_without_data(bench):
    np.savez("val.npz", images=4 * noise(50, 3, 32, 32))
    words = ["--model", detector("blind.onnx", 0), detector("same.onnx"), "--reference", detector("m.onnx"), *BRIEF]
    assert [each["quality"]["verdict"] for each in bench(*words, "--data", "val.npz").results] == [
        "reference",
        "lost",
        "kept",
    ]
    assert bench(*words).statuses == ["PASS", "FAIL", "PASS"]


def test_outputs_are_split_by_scale_and_a_nearly_constant_part_is_judged_by_its_size():
    rng = np.random.default_rng(0)

    def parts(*columns):
        rows = [[np.float32(row)] for row in np.column_stack(columns)]
        movement = PartVariation(splits := find_splits(rows))
        for row in rows:
            movement.add(split_into_parts(row, splits))
        return [split.parts for split in splits], movement.steady_norms()

    usual, score = rng.normal(size=99), rng.random(99)
    assert parts(usual, 3 * usual) == ([], [])
    assert parts(640 * score, score, score / 1e4) == ([[0, 1, 1]], [None, None])  # a class that never comes up
    assert parts(300 + 50 * usual, score / 110) == ([[0, 1]], [None, None])  # the risk of a rare event
    assert parts(usual, usual / 1e6) == ([[0, 1]], [None, 1])
    assert parts(usual, 1000 + usual / 100) == ([[1, 0]], [pytest.approx(1000, abs=1), None])


@pytest.mark.model
def test_noise_in_a_nearly_constant_part_does_not_fail_a_good_model(bench):
    def with_steady_parts(name, wobble):
        weights = noise(32, 6) * np.float32([1, 1, 1, 1, 1e-6 * wobble, 1e-4 * wobble**2])
        nodes = [node("Gemm", ["x", "w", "b"], ["y"])]
        return onnx_graphs.save(
            name, nodes, [tensor("x", ["batch", 32])], w=weights, b=np.float32([0, 0, 0, 0, 0, 1000])
        )

    np.savez("val.npz", x=4 * noise(500, 32))
    words = ["--model", with_steady_parts("noisy.onnx", 100), "--reference", with_steady_parts("m.onnx", 1), *BRIEF]
    assert bench(*words, "--data", "val.npz").passed()[1]["quality"]["verdict"] == "kept"
    bench(*words, "--parity-bound", 0.01).passed()


def test_a_logit_that_is_near_zero_by_chance_is_not_split_off():
    rows = np.random.default_rng(0).normal([3, -2, 0, 4], 0.05, (32, 4))
    assert find_splits([row] for row in rows) == []
    assert [split.parts for split in find_splits([row * [1, 1, 0.1, 1]] for row in rows)] == [[0, 0, 1, 0]]

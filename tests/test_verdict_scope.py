"""A verdict covers the cell that it is given to, a good model passes, and nothing rests on a guess."""

import argparse
from pathlib import Path

from veribench.benchmarks.base.int8_recipes import Operator, head_arithmetic, transformer_glue
from veribench.benchmarks.onnx.harness import OnnxHarness
from veribench.core.analysis.quality.output_parts import Movement, find_splits, parts_of
from veribench.core.common.errors import UsageError
from veribench.core.schema import RuntimeOptions, Spec

import numpy as np
import onnxruntime
import pytest

import onnx_graphs
from helpers import BRIEF, check, measure_here, plan
from onnx_graphs import node, noise, tensor

model = pytest.mark.model
DETECTOR = """
import torch

class Detector(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.body = torch.nn.Conv2d(3, 16, 4, 4)
        self.boxes, self.scores = torch.nn.Conv2d(16, 4, 1), torch.nn.Conv2d(16, 3, 1)
        self.scores.weight.data *= 6

    def forward(self, images):
        features = self.body(images).relu()
        return torch.cat([self.boxes(features).sigmoid() * 640, torch.sigmoid(self.scores(features))], 1).flatten(2)

class Mixer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.patches, self.norm = torch.nn.Conv2d(3, 32, 8, 8), torch.nn.LayerNorm(32)
        self.inner, self.head = torch.nn.Linear(32, 32), torch.nn.Linear(31, 8)
        self.register_buffer("outlier", torch.eye(32)[0] * 2000)

    def forward(self, images):
        tokens = self.patches(images).flatten(2).transpose(1, 2)
        tokens = tokens + self.inner(self.norm(tokens)) + self.outlier
        return self.head(tokens[..., 1:].mean(1))
"""


def detector(name, scores_factor=1.0):
    """One output holds 4 box values in pixels and 3 scores, for each of 64 places."""
    nodes = [
        node("Conv", ["images", "w"], ["a"], strides=[4, 4]),
        node("Relu", ["a"], ["h"]),
        *(node("Conv", ["h", f"w_{part}"], [f"{part}_logits"]) for part in ("box", "score")),
        *(node("Sigmoid", [f"{part}_logits"], [f"{part}_shares"]) for part in ("box", "score")),
        *(node("Mul", [f"{part}_shares", f"{part}_scale"], [part]) for part in ("box", "score")),
        node("Concat", ["box", "score"], ["y"], axis=1),
    ]
    weights = {"w": noise(16, 3, 4, 4) / 2, "w_box": 2 * noise(4, 16, 1, 1), "w_score": 2 * noise(3, 16, 1, 1)}
    scales = {"box_scale": np.float32(1280), "score_scale": np.float32(scores_factor)}
    return onnx_graphs.save(name, nodes, [tensor("images", ["batch", 3, 32, 32])], **weights, **scales)


def outputs_of(file, rows, batch=1):
    session = onnxruntime.InferenceSession(file, providers=["CPUExecutionProvider"])
    name = session.get_inputs()[0].name
    return np.concatenate([session.run(None, {name: rows[n : n + batch]})[0] for n in range(0, len(rows), batch)])


@model
def test_a_detector_without_its_scores_fails_with_and_without_data(bench):
    np.savez("val.npz", images=4 * noise(50, 3, 32, 32))
    words = ["--model", detector("blind.onnx", 0), detector("same.onnx"), "--reference", detector("m.onnx"), *BRIEF]
    assert [each["quality"]["verdict"] for each in bench(*words, "--data", "val.npz").results] == [
        "reference",
        "lost",
        "kept",
    ]
    assert bench(*words).statuses == ["PASS", "FAIL", "PASS"]


@model
def test_the_default_int8_keeps_a_detectors_scores_and_a_transformers_small_features(bench):
    np.savez("val.npz", images=(rows := 4 * noise(500, 3, 32, 32)))
    Path("mine.py").write_text(DETECTOR)
    words = ["--model", "mine.py:Detector", "mine.py:Mixer", "--precision", "int8", "--data", "val.npz", *BRIEF]
    results = bench(*words, "--framework", "pytorch", "onnx").passed()
    assert [each["quality"]["verdict"] for each in results] == ["kept"] * 4
    assert [each["ran"]["precision"] for each in results] == ["int8"] * 4
    words = ["--model", detector("m.onnx"), "--precision", "int8", "--data", "val.npz", *BRIEF]
    on_onnx, on_openvino = bench(*words, "--framework", "onnx", "openvino").passed()
    assert [each["quality"]["verdict"] for each in (on_onnx, on_openvino)] == ["kept", "kept"]
    before, after = (outputs_of(file, rows[:50])[:, 4:] for file in ("m.onnx", on_onnx["model_file"]))
    assert np.abs(before - after).mean() < 0.02


def test_only_a_head_with_arithmetic_and_only_a_transformers_glue_stay_in_floating_point():
    def chain(*roles):
        return [Operator(str(n), role, [str(n - 1)] * (n > 0)) for n, role in enumerate(roles)]

    classifier = chain("convolution", "arithmetic", "other", "convolution", "other", "product", "arithmetic", "softmax")
    assert (head_arithmetic(classifier), transformer_glue(classifier)) == ([], [])
    assert head_arithmetic(chain("convolution", "softmax", "convolution", "arithmetic")) == ["1", "2", "3"]
    hybrid = chain("convolution", "other", "convolution", "arithmetic", "norm", "product", "softmax", "product")
    assert transformer_glue(hybrid) == ["3", "4", "6"]


def test_parts_follow_the_scales_and_a_nearly_constant_one_is_judged_by_its_size():
    rng = np.random.default_rng(0)

    def parts(*columns):
        rows = [[np.float32(row)] for row in np.column_stack(columns)]
        movement = Movement(splits := find_splits(rows))
        for row in rows:
            movement.add(parts_of(row, splits))
        return [split.parts for split in splits], movement.steady_norms()

    usual, score = rng.normal(size=99), rng.random(99)
    assert parts(usual, 3 * usual) == ([], [])
    assert parts(640 * score, score, score / 1e4) == ([[0, 1, 1]], [None, None])  # a class that never comes up
    assert parts(300 + 50 * usual, score / 110) == ([[0, 1]], [None, None])  # the risk of a rare event
    assert parts(usual, usual / 1e6) == ([[0, 1]], [None, 1])
    assert parts(usual, 1000 + usual / 100) == ([[1, 0]], [pytest.approx(1000, abs=1), None])


@model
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


def separable(rows):
    """A classifier in m.onnx, and rows that it gets right by a wide margin."""
    rng = np.random.default_rng(0)
    centres, labels = np.float32(rng.normal(size=(4, 16))), rng.integers(0, 4, rows)
    onnx_graphs.save("m.onnx", [node("MatMul", ["x", "w"], ["y"])], [tensor("x", ["batch", 16])], w=centres.T.copy())
    return np.float32(centres[labels] + 0.2 * rng.normal(size=(rows, 16))), labels


@model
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


@model
def test_a_float_model_that_mixes_its_rows_is_scored_at_each_batch_size(bench):
    x, labels = separable(64)
    np.savez("val.npz", x=x, label=labels)
    onnx_graphs.save("m.onnx", [node("Softmax", ["x"], ["y"], axis=0)], [tensor("x", ["batch", 16])])
    results = bench("--model", "m.onnx", "--data", "val.npz", "--batch_size", 2, 8, *BRIEF).passed()
    assert [each["quality"]["batch_size"] for each in results] == [2, 8]


@model
def test_copies_and_calibrating_samples_add_no_evidence(bench):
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


VARIANTS = """
import torch

DRAWN_ON_IMPORT = torch.randn(8)

class Net(torch.nn.Linear):
    def __init__(self):
        super().__init__(8, 4)
        self.bias.data += DRAWN_ON_IMPORT[:4]

class Same:
    def prepare(self, model):
        return model

class Changed:
    changes_weights = True

    def prepare(self, model):
        model.weight.data[:, 0] = 0
        return model
"""


@model
def test_a_users_variant_is_judged_on_every_row_against_the_same_weights(bench):
    rows = noise(200, 8)
    rows[:, 0] = 30 * (np.arange(200) % 2)  # a feature that the first row lacks
    np.save("rows.npy", rows)
    Path("mine.py").write_text(VARIANTS)
    words = ["--set", "inputs.x.file=rows.npy", "--variant", "mine.py:Same", "mine.py:Changed", *BRIEF]
    same, changed = bench("--model", "mine.py:Net", *words).results
    assert (same["status"], same["changes_weights"], changed["status"]) == ("PASS", False, "FAIL")
    assert check(changed, "parity")["detail"].startswith("over 200 distinct rows, 100 past the bound")


@pytest.mark.parametrize("flag", ["--data", "--calibration"])
def test_integer_pixels_for_a_float_input_are_refused(flag):
    np.savez("bytes.npz", x=np.arange(640).reshape(20, 32).astype(np.uint8))
    with pytest.raises(UsageError, match=r"holds uint8 for input x.*pixels / 255"):
        plan(["--model", onnx_graphs.product("m.onnx"), flag, "bytes.npz", "--precision", "int8"])


@model
def test_no_verdict_rests_on_made_up_inputs_training_mode_or_a_guessed_batch_axis(bench):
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


@pytest.mark.parametrize(
    ("provider", "options", "computed", "bound"),
    [
        ("VitisAI", {}, "bf16", 0.1),
        ("QNN", {"backend_path": "QnnHtp.dll"}, "fp16", 0.02),
        ("QNN", {"backend_type": "cpu"}, "fp32", 0.001),
        ("CUDA", {}, "fp32", 0.001),
    ],
)
def test_a_provider_that_computes_fp32_in_a_half_type_gets_that_bound(provider, options, computed, bound):
    spec = Spec(provider=f"{provider}ExecutionProvider", runtime=RuntimeOptions(provider_options=options))
    harness = OnnxHarness(spec.model_copy(update={"use_case": "forward"}), argparse.Namespace())
    assert (spec.precision_computed, harness.parity_bound(), harness.task.is_lossy) == (computed, bound, bound > 0.001)


@model
def test_such_a_provider_is_labelled_as_configured(monkeypatch):
    """The CPU stands in for the NPU."""
    monkeypatch.setattr("veribench.core.schema.spec.half_type_for_fp32", lambda *_: "bf16")
    source = str(Path(onnx_graphs.product("m.onnx")).absolute())
    result = measure_here(OnnxHarness, framework="onnx", use_case="forward", source=source, batch_size=1)
    assert (result.status, result.ran.precision, result.ran.evidence) == ("PASS", "bf16", "configured")
    assert "bound 0.1" in next(each.detail for each in result.checks if each.name == "parity")


@model
def test_an_offset_that_all_classes_share_does_not_make_their_scores_the_same(bench):
    nodes = [node("Add", ["h", "offset"], ["y"])]
    onnx_graphs.product("m.onnx", *nodes, offset=np.float32(-3000))
    x = noise(40, 32)
    np.savez("val.npz", x=x, label=(x @ noise(32, 32)).argmax(1))
    result = bench("--model", "m.onnx", "--data", "val.npz", "--precision", "int8_dynamic", *BRIEF).result
    assert (result["quality"]["verdict"], result["quality"].get("same_outputs")) == ("undecided", None)


def test_flattened_pixels_of_an_unknown_scale_are_refused():
    np.savez("val.npz", x=np.ones((9, 784), np.int64))
    with pytest.raises(UsageError, match="holds int64 for input x"):
        plan(["--model", onnx_graphs.relu("m.onnx", tensor("x", ["batch", 784])), "--data", "val.npz"])


def test_a_logit_that_lies_near_zero_by_chance_is_no_part_of_its_own():
    rows = np.random.default_rng(0).normal([3, -2, 0, 4], 0.05, (32, 4))
    assert find_splits([row] for row in rows) == []
    assert [split.parts for split in find_splits([row * [1, 1, 0.1, 1]] for row in rows)] == [[0, 0, 1, 0]]

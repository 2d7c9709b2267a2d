"""How int8 models are calibrated, and which of their operators stay in floating point."""

import json
from pathlib import Path

from veribench.benchmarks.base.int8_recipes import GraphNode, float_head_operators, float_transformer_operators

import numpy as np
import onnxruntime
import pytest

import onnx_graphs
from helpers import BRIEF, CPU, hub_model, plan
from onnx_graphs import classifier, detector, node, noise, outputs_of, save_labelled_rows, tensor


@pytest.mark.model
def test_calibration_rows_are_kept_out_of_scoring_whatever_the_row_order(bench, monkeypatch):
    found = []
    for order in (slice(None), np.random.default_rng(0).permutation(400)):
        save_labelled_rows(rows=400, order=order)
        words = ["--model", classifier("m.onnx"), "--data", "val.npz", "--precision", "int8", *BRIEF]
        outcome = bench(*words, env={"VERIBENCH_CACHE": Path(f"cache{len(found)}").absolute()})
        found.append(outcome.result)
    first, second = found
    assert (first["quality"], first["quality"]["samples"]) == (second["quality"], 360)
    assert first["recipe"]["calibrated_on"] == "40 samples of val.npz, kept out of the scoring"
    assert "on 40 samples of val.npz, kept out" in outcome.run_file.with_suffix(".md").read_text()
    assert first["quality"]["verdict"] == "undecided"
    assert f"about {first['quality']['samples_needed']:,} samples would decide it" in outcome.out
    x, labels = save_labelled_rows(rows=400)
    own = onnxruntime.InferenceSession(first["model_file"]).run(None, {"x": x})[0].argmax(1)
    assert first["metrics"]["accuracy_percent"] == pytest.approx(100 * (own == labels).mean(), abs=2.5)


@pytest.mark.model
def test_each_recipe_is_followed_and_counts_as_a_different_workload(bench):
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


def test_recipes_do_not_duplicate_the_fp32_cell():
    words = [
        "--precision",
        "fp32",
        "int8",
        "--set",
        "runtime_options={a: {per_channel: false}, b: {reduce_range: true}}",
    ]
    cells = plan(["--model", onnx_graphs.product("m.onnx"), *words]).cells
    assert sorted(cell.spec.precision for cell in cells) == ["fp32", "int8", "int8"]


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


@pytest.mark.model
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


def test_only_head_arithmetic_and_transformer_glue_operators_stay_in_floating_point():
    def chain(*roles):
        return [GraphNode(str(n), role, [str(n - 1)] * (n > 0)) for n, role in enumerate(roles)]

    classifier = chain("convolution", "arithmetic", "other", "convolution", "other", "product", "arithmetic", "softmax")
    assert (float_head_operators(classifier), float_transformer_operators(classifier)) == ([], [])
    assert float_head_operators(chain("convolution", "softmax", "convolution", "arithmetic")) == ["1", "2", "3"]
    hybrid = chain("convolution", "other", "convolution", "arithmetic", "norm", "product", "softmax", "product")
    assert float_transformer_operators(hybrid) == ["3", "4", "6"]


@pytest.mark.model
def test_int8_on_a_resnet_reports_the_share_of_work_that_ran_in_int8(bench):
    hub_model("timm/resnet18.a1_in1k")
    outcome = bench(
        "--model", "resnet18", "--precision", "fp32", "int8", "int8_dynamic", "--batch_size", 1, "--profile", *CPU
    )
    found = {(result["framework"], result["precision"]): result for result in outcome.passed()}
    dynamic = found["pytorch", "int8_dynamic"]["ran"]
    share = 512 * 1000 / 1.814e9  # the last layer, out of all of ResNet-18's multiply-adds
    assert (dynamic["precision"], dynamic["precision_shares"]["int8"]) == ("fp32", pytest.approx(share, rel=0.02))
    assert "only 0.028% of the multiply-adds ran in int8" in outcome.out
    for framework in ("pytorch", "onnx"):
        static, plain = found[framework, "int8"], found[framework, "fp32"]
        assert (static["ran"]["precision"], static["check_level"]) == ("int8", "known_answer")
        assert static["metrics"]["weights_gb"] < 0.3 * plain["metrics"]["weights_gb"]
        assert "conv" in plain["profile"]["operators"][0]["name"].lower()
        assert (outcome.folder / plain["artifacts"]["trace"]).stat().st_size > 1000


@pytest.mark.model
def test_compiled_dynamic_int8_comes_from_torchao_on_a_cpu_with_vnni(bench):
    import numpy as np

    (bench.cwd / "net.py").write_text(
        "from torch import nn\ndef build():\n    return nn.Sequential(nn.Linear(64, 32))\n"
    )
    np.savez(bench.cwd / "rows.npz", x=np.random.default_rng(0).standard_normal((200, 64), np.float32))
    words = ["--model", "net.py:build", "--data", "rows.npz", "--precision", "int8_dynamic", "--variant", "compile"]
    outcome = bench(*words, "--max-quality-loss", 20, "--export", "ship", *CPU)
    (result,) = outcome.passed()
    has_vnni = "vnni" in " ".join(outcome.run["system"]["cpu"]["instruction_sets"])
    assert (result["ran"]["precision"], result["recipe"].get("library")) == (
        "int8_dynamic",
        "torchao" if has_vnni else None,
    )
    assert ("from torchao" in (bench.cwd / "ship" / "README.md").read_text()) == has_vnni

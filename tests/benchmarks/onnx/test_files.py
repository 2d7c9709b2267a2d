"""ONNX files with unusual inputs, outputs, operators or external weights."""

import shutil
from pathlib import Path

from veribench.benchmarks.onnx.files import onnx_files

import numpy as np
import onnxruntime
import pytest
from onnx import helper

import onnx_graphs
import onnx_suite
from helpers import BRIEF, CPU, check
from onnx_graphs import INT64, STRING, node, noise, tensor
from tiny_models import built, save_product


def by_model(outcome):
    return {result["model"].removesuffix(".onnx"): result for result in outcome.results}


def packed(name, bits, level):
    shape = {"K": 32, "N": 16, "block_size": 32}
    product = node(
        "MatMulNBits", ["x", "q", "s"], ["y"], domain="com.microsoft", bits=bits, accuracy_level=level, **shape
    )
    weights = np.random.default_rng(0).integers(0, 255, (16, 1, 4 * bits), np.uint8)
    onnx_graphs.save(name, [product], [tensor("x", ["b", 32])], q=weights, s=np.full(16, 0.01, "f"))


@pytest.mark.model
def test_unusual_inputs_outputs_and_operators(bench):
    labels = {"classlabels_strings": ["a", "b"], "coefficients": noise(8).tolist(), "intercepts": [0.0, 0.0]}
    classify = node("LinearClassifier", ["x"], ["label", "p"], domain="ai.onnx.ml", **labels)
    onnx_graphs.save("labels.onnx", [classify], [tensor("x", [None, 4])], [tensor("label", [None], STRING), "p"])
    lower = node("Identity", ["words"], ["y"])
    onnx_graphs.save("words.onnx", [lower], [tensor("words", ["batch", 3], STRING)], [tensor("y", None, STRING)])
    sequence = helper.make_tensor_sequence_value_info("xs", 1, [4])
    onnx_graphs.save("list.onnx", [node("ConcatFromSequence", ["xs"], ["y"], axis=0)], [sequence])
    some = [node("RandomUniformLike", ["x"], ["r"]), node("Round", ["r"], ["k"]), node("NonZero", ["k"], ["y"])]
    onnx_graphs.save("varying.onnx", some, [tensor("x", ["b", 4096])], [tensor("y", None, INT64)])
    # Two random counts are equal once in a hundred times, so the warning is asserted on a count of the seeded inputs.
    positive = [node("Greater", ["x", "half"], ["k"]), node("NonZero", ["k"], ["y"])]
    onnx_graphs.save(
        "counting.onnx", positive, [tensor("x", ["b", 4096])], [tensor("y", None, INT64)], half=np.float32(0.5)
    )
    none = [node("Greater", ["h", "high"], ["k"]), node("NonZero", ["k"], ["y"])]
    onnx_graphs.product("empty.onnx", *none, outputs=[tensor("y", None, INT64)], high=np.float32(99))
    for name, first, rest in [("masked", -np.inf, 0), ("all_masked", -np.inf, -np.inf), ("overflow", np.inf, 0)]:
        onnx_graphs.product(f"{name}.onnx", node("Add", ["h", "m"], ["y"]), m=np.array([first] + [rest] * 31, "f"))
    onnx_graphs.product("dropout.onnx", node("Dropout", ["h", "p", "on"], ["y"]), p=np.float32(0.5), on=True)
    packed("bits8.onnx", 8, 4)
    packed("bits4.onnx", 4, 0)
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = "small.ort"
    onnxruntime.InferenceSession(onnx_graphs.product("plain/m.onnx"), options, providers=["CPUExecutionProvider"])

    found = by_model(bench("--model", *Path().glob("*.onnx"), "small.ort", *BRIEF))
    others = {name: result["status"] for name, result in found.items() if result["status"] != "PASS"}
    assert (len(found), others) == (13, {"empty": "SKIP", "all_masked": "FAIL", "overflow": "FAIL"})
    assert "give real data, as in --set inputs.x.file=x.npy" in found["empty"]["reason"]
    for name, kind in {"masked": "not finite", "dropout": "training mode", "counting": "work follows the data"}.items():
        assert kind in found[name]["warning_kinds"].values()
    assert check(found["words"], "repeatable")["passed"]
    labelled = {
        name: (found[name]["ran"]["precision"], found[name]["ran"].get("weights")) for name in ("bits8", "bits4")
    }
    assert labelled == {"bits8": ("int8", None), "bits4": ("fp32", "int4")}


@pytest.mark.model
def test_int8_conversion_handles_masks_constant_outputs_and_symlinked_weights(bench):
    onnx_graphs.product("masked.onnx", node("Add", ["h", "m"], ["y"]), m=np.array([-np.inf] + [0] * 31, "f"))
    onnx_graphs.product(
        "saturated.onnx", node("Add", ["h", "c"], ["z"]), node("Sigmoid", ["z"], ["y"]), c=np.float32(50)
    )
    onnx_graphs.product("one_number.onnx", node("ReduceMax", ["h"], ["y"]))
    apart = {"save_as_external_data": True, "location": "linked.onnx_data", "size_threshold": 0}
    onnx_graphs.product("snapshot/linked.onnx", options=apart)
    Path("blobs").mkdir()
    for number, link in enumerate(list(Path("snapshot").iterdir())):
        link.rename(f"blobs/{number}")
        link.symlink_to(f"../blobs/{number}")
    found = by_model(bench("--model", *Path().glob("**/*.onnx"), "--precision", "int8_dynamic", *BRIEF))
    assert "the reference is constant" in found.pop("saturated")["reason"]
    assert [(result["status"], result["check_level"]) for result in found.values()] == [("PASS", "parity")] * 3


@pytest.mark.model
def test_the_onnx_packages_own_models_pass_on_their_own_data(tmp_path):
    models = onnx_suite.stored_models()
    runnable, results = onnx_suite.plainly_runnable(models), onnx_suite.measured(models, tmp_path)
    assert len(results) == len(models) >= len(runnable) > 20
    assert onnx_suite.faults(results, runnable) == {}


@pytest.mark.model
def test_external_data_of_a_constant_is_part_of_the_model(bench):
    outside = {"save_as_external_data": True, "location": "w.bin", "size_threshold": 0, "convert_attribute": True}
    good = save_product(bench.cwd / "good" / "model.onnx", np.eye(32), **outside)
    bad = shutil.copytree(good.parent, bench.cwd / "bad") / "model.onnx"
    np.full(32 * 32, np.nan, np.float32).tofile(bad.with_name("w.bin"))
    plain, quantized, *others = bench("--model", good, bad, "--precision", "fp32", "int8_dynamic", *CPU).results
    assert [each["status"] for each in (plain, quantized, *others)] == ["PASS", "PASS", "FAIL", "FAIL"]
    assert plain["metrics"]["disk_gb"] * 1e9 == pytest.approx(good.stat().st_size + 32 * 32 * 4)
    assert plain["weights_digest"] != others[0]["weights_digest"]


@pytest.mark.model
def test_the_skeleton_of_a_file_drops_its_weights_and_nothing_else(tmp_path):
    from veribench.benchmarks.onnx.graph_reader import load_without_weights, tensors_in

    import onnx

    def without_weights(whole):
        for stored in tensors_in(whole):
            stored.ClearField("raw_data")
        return whole

    product = onnx.load(save_product(tmp_path / "inner.onnx", np.eye(500))).graph
    branch = onnx.helper.make_node("If", ["c"], ["y"], then_branch=product, else_branch=product, thresholds=[0.5] * 999)
    onnx.save(nested := onnx.helper.make_model(onnx.helper.make_graph([branch], "g", [], [])), tmp_path / "nested.onnx")
    for path in (tmp_path / "nested.onnx", built("files") / "fixed.onnx"):
        assert load_without_weights(path).ByteSize() < path.stat().st_size / 2
        assert without_weights(load_without_weights(path)) == without_weights(onnx.load(path))
    onnx.save(
        nested, tmp_path / "outside.onnx", save_as_external_data=True, location="deep.bin", convert_attribute=True
    )
    assert [path.name for path in onnx_files(tmp_path / "outside.onnx")] == ["outside.onnx", "deep.bin"]

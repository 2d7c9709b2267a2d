"""The example plugin from the docs, installed outside the checkout and run on the real LiteRT."""

import importlib.util
import shutil
import subprocess
import sys

import numpy as np
import pytest

from helpers import BRIEF, ROOT, SCRIPTS, lacking

pytestmark = [pytest.mark.model, pytest.mark.xdist_group("litert")]


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    if not importlib.util.find_spec("ai_edge_litert") or not shutil.which("gcc"):
        lacking("needs ai-edge-litert and gcc")
    folder = tmp_path_factory.mktemp("litert")
    source = shutil.copytree(ROOT / "docs" / "examples" / "litert", folder / "source")
    install = ["install", "-q", "--no-deps", "--no-build-isolation", "--target", folder / "site", source]
    subprocess.run([sys.executable, "-m", "pip", *install], check=True)
    library = folder / "site" / "libtanh.so"
    subprocess.run(["gcc", "-shared", "-fPIC", "-o", library, SCRIPTS / "tanh_delegate.c", "-lm"], check=True)
    return folder / "site"


@pytest.fixture
def litert(bench, site):
    return lambda *words: bench(*words, *BRIEF, env={"PYTHONPATH": site})


def save_tflite(path, weights, batch=-1):
    """x -> FULLY_CONNECTED -> TANH -> y. int8 weights beside float activations are LiteRT's dynamic quantization."""
    import flatbuffers
    from ai_edge_litert import schema_py_generated as schema

    def made(kind, **fields):
        vars(thing := getattr(schema, f"{kind}T")()).update(fields)
        return thing

    def rows(name, width):
        return made("Tensor", name=name, shape=[abs(batch), width], shapeSignature=[batch, width])

    matrix = made("Tensor", name="w", shape=list(weights.shape), buffer=1)
    if weights.dtype == np.int8:
        matrix.type = schema.TensorType.INT8
        matrix.quantization = made("QuantizationParameters", scale=[0.01], zeroPoint=[0])
    options = {
        "builtinOptionsType": schema.BuiltinOptions.FullyConnectedOptions,
        "builtinOptions": made("FullyConnectedOptions"),
    }
    operators = [
        made("Operator", inputs=[0, 1, -1], outputs=[2], **options),
        made("Operator", opcodeIndex=1, inputs=[2], outputs=[3]),
    ]
    tensors = [rows("x", weights.shape[1]), matrix, rows("product", len(weights)), rows("y", len(weights))]
    codes = [schema.BuiltinOperator.FULLY_CONNECTED, schema.BuiltinOperator.TANH]
    model = made(
        "Model",
        version=3,
        operatorCodes=[made("OperatorCode", builtinCode=code, deprecatedBuiltinCode=code, version=1) for code in codes],
        subgraphs=[made("SubGraph", tensors=tensors, inputs=[0], outputs=[3], operators=operators)],
        buffers=[made("Buffer"), made("Buffer", data=np.frombuffer(weights.tobytes(), np.uint8))],
    )
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    path.write_bytes(builder.Output())
    return path


WEIGHTS = np.random.default_rng(0).standard_normal((8, 16), np.float32)


def test_a_file_is_recognised_by_its_content_and_labelled_by_its_graph(bench, litert):
    files = [
        save_tflite(bench.cwd / "plain.bin", WEIGHTS),
        save_tflite(bench.cwd / "says_fp32.tflite", (WEIGHTS * 20).astype(np.int8)),
        save_tflite(bench.cwd / "nan.tflite", WEIGHTS * np.nan),
        save_tflite(bench.cwd / "fixed.tflite", WEIGHTS, batch=2),
    ]
    outcome = litert("--model", *files, "--batch_size", 3)
    plain, quantized, broken, fixed = outcome.results
    assert plain["id"] == "litert/forward/inference/plain.bin/eager/fp32/cpu/b3"
    assert [(r["status"], r["ran"]["precision"]) for r in (plain, quantized)] == [("PASS", "fp32"), ("PASS", "int8")]
    assert plain["checks"][0]["detail"] == "all 24 values are finite"
    assert (broken["status"], "fixed at batch 2" in fixed["reason"]) == ("FAIL", True)
    assert {"ai-edge-litert", "veribench-litert"} <= outcome.run["system"]["libraries"].keys()


def test_a_delegate_is_ranked_if_it_computes_and_skipped_otherwise(bench, litert, site):
    library = site / "libtanh.so"
    providers = ["XNNPACK", library, f"{library}:takes=nothing", f"{library}:backends=GpuAcc", "libarmnnDelegate.so"]
    outcome = litert("--model", save_tflite(bench.cwd / "m.tflite", WEIGHTS, batch=1), "--provider", *providers)
    own, delegated, idle, refused, absent = outcome.results
    assert outcome.statuses == ["PASS", "PASS", "SKIP", "SKIP", "SKIP"], outcome.out
    assert (own["device"], delegated["id"]) == (
        "cpu",
        "litert/forward/inference/m.tflite/eager/fp32/delegate/b1/provider=libtanh.so",
    )
    ran = delegated["ran"]
    assert (ran["device_shares"], ran["cpu_operators"]) == ({"delegate": 0.5, "cpu": 0.5}, {"FULLY_CONNECTED": 1})
    assert "m.tflite: ranked" in outcome.out
    assert "partial offload" in [finding["kind"] for finding in outcome.run["findings"]]
    assert "took none of the graph's nodes" in idle["reason"]
    assert "no such option" in refused["reason"]
    assert "libarmnnDelegate.so did not load" in absent["reason"]


def test_an_unsupported_precision_and_a_truncated_file_are_explained(bench, litert):
    file = save_tflite(bench.cwd / "m.tflite", WEIGHTS)
    assert (
        "LiteRT runs m.tflite only as it is, in fp32" in litert("--model", file, "--precision", "int8").result["reason"]
    )
    file.write_bytes(file.read_bytes()[:100])
    outcome = litert("--model", file)
    assert (outcome.code, "LiteRT cannot read" in outcome.err) == (2, True)

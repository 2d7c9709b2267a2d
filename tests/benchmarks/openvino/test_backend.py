"""The OpenVINO backend, on the real runtime and the real NNCF."""

import shutil
import subprocess
import sys
from pathlib import Path

from veribench.benchmarks.openvino.files import describe_ir
from veribench.core.common.errors import UsageError
from veribench.utils.inputs.batch_axis import with_batch_axes
from veribench.utils.machine.cpu import describe_cpu, has_native_support

import pytest

from helpers import BRIEF, ROOT, card, check, hub_model, made_up_system, plan, strict_json
from tiny_models import built

OPENVINO = ["--framework", "openvino", *BRIEF]


@pytest.fixture
def ir(tmp_path):
    """As OpenVINO saves one by default, with its weights rounded to fp16."""
    import openvino as ov

    ov.save_model(ov.Core().read_model(built("files") / "dynamic.onnx"), tmp_path / "net.xml")
    return tmp_path / "net.xml"


@pytest.mark.model
def test_openvino_is_ranked_beside_onnx_and_labelled_by_its_kernels(bench):
    hub_model("timm/resnet18.a1_in1k")
    words = ["--framework", "onnx", "openvino", "--precision", "fp32", "int8", "bf16", "fp16", "--batch_size", 2]
    outcome = bench("--model", "resnet18", *words, "--device", "cpu", "--profile", *BRIEF)
    found = {r["precision"]: r for r in outcome.results if r["framework"] == "openvino"}
    assert {(r["status"], r["check_level"], r["ran"]["threads"]) for r in found.values()} == {
        ("PASS", "known_answer", 1)
    }
    assert found["fp32"]["ran"]["precision_shares"] == {"fp32": 1}
    assert found["fp32"]["metrics"]["parity_relative_error"] < 1e-5  # weights rounded to fp16 give 1e-3
    assert found["int8"]["ran"]["precision_shares"]["int8"] > 0.99
    assert found["int8"]["metrics"]["weights_gb"] < 0.3 * found["fp32"]["metrics"]["weights_gb"]
    for half in ("bf16", "fp16"):
        # Whatever the processor, an answer as exact as fp32's was computed in fp32.
        is_exact = found[half]["metrics"]["parity_relative_error"] < 1e-5
        assert found[half]["ran"]["precision"] == ("fp32" if is_exact else half)
        is_native = has_native_support(describe_cpu(), half)
        assert not is_exact or f"fp32 (asked {half})" in outcome.out
        is_emulated = any(warning.startswith("emulated precision") for warning in found[half].get("warnings", []))
        assert is_emulated == (not is_exact and not is_native)
    assert found["fp32"]["profile"]["operators"][0]["name"] == "Convolution"
    assert strict_json((outcome.folder / found["fp32"]["artifacts"]["trace"]).read_text())[0]["ph"] == "X"
    ranked = outcome.out.partition("resnet18: ranked")[2].partition("Speed-up is over")[0]
    assert (ranked.count(" openvino "), ranked.count(" onnx ")) == (4, 3)


@pytest.mark.model
def test_ir_files_run_on_openvino_by_default_and_conversions_are_checked(bench, ir):
    outcome = bench("--model", ir, "--precision", "fp32", "int8", "--batch_size", 3, *BRIEF)
    plain, quantized = outcome.passed()
    assert [(r["framework"], r["ran"]["precision"], r["check_level"]) for r in (plain, quantized)] == [
        ("openvino", "fp32", "finite"),  # though each of its layers states f16
        ("openvino", "int8", "parity"),
    ]
    assert plain["metrics"]["disk_gb"] * 1e9 == pytest.approx(ir.stat().st_size + ir.with_suffix(".bin").stat().st_size)
    assert quantized["metrics"]["parity_relative_error"] > 0
    assert "fp32 (fp16 weights)" in outcome.out
    (again,) = bench("--model", quantized["model_file"], *BRIEF).passed()
    assert (again["precision"], again["ran"]["precision"]) == ("int8", "int8")
    assert bench("--model", ir, "--precision", "int8", "--parity-bound", 1e-6, *BRIEF).result["fault"] == "check failed"


@pytest.mark.model
def test_a_users_onnx_and_torch_models_must_match_their_originals(bench):
    files = [built("files") / name for name in ("any_size.onnx", "my model, é.pt")]
    for result in bench("--model", *files, "--shape", "B,3,16,16", "--batch_size", 2, *OPENVINO).passed():
        assert (result["check_level"], result["metrics"]["parity_relative_error"] < 1e-5) == ("parity", True)


@pytest.mark.model
def test_detection_and_sentiment_models_give_their_known_answers(bench):
    env = {"VERIBENCH_DATA": "", "VERIBENCH_DOWNLOADS": "none"}
    (detector,) = bench("--model", built("detector") / "trained.pt", *OPENVINO, env=env).passed()
    assert check(detector, "box_overlaps")["passed"]
    hub_model(repo := "distilbert/distilbert-base-uncased-finetuned-sst-2-english")
    (sentiment,) = bench("--model", repo, "--batch_size", 1, *OPENVINO).passed()
    assert check(sentiment, "damning_review")["detail"] == "rated NEGATIVE"


@pytest.mark.model
def test_a_damaged_ir_is_named(ir):
    weights = ir.with_suffix(".bin")
    shutil.copy(ir, lonely := ir.with_name("lonely.xml"))
    (cut := ir.with_name("cut.xml")).write_bytes(ir.read_bytes()[:500])
    weights.write_bytes(weights.read_bytes()[:500])
    for file, cause in {
        lonely: "lonely.bin, which is not beside it",
        cut: "truncated",
        ir: "net.bin is truncated",
    }.items():
        with pytest.raises(UsageError, match=cause):
            plan(["--model", file])


@pytest.mark.model
def test_the_batch_axis_of_an_ir_follows_from_its_operators_and_is_no_guess():
    import numpy as np
    import openvino as ov
    from openvino import opset13 as ops

    rows = ops.parameter([5, 8], np.float32, name="rows")
    ov.save_model(ov.Model(ops.matmul(rows, np.ones((8, 2), np.float32), False, False), [rows]), "product.xml")
    (rows,) = with_batch_axes(describe_ir(Path("product.xml"))["inputs"], None)
    assert (rows.batch_axis, rows.batch_is_a_guess) == (0, False)


@pytest.mark.model
def test_the_harness_runs_as_a_standalone_script(ir):
    script = ROOT / "benchmarks" / "openvino" / "harness.py"
    result = strict_json(subprocess.check_output([sys.executable, script, "--model", ir, "--iterations", "2"]))
    assert (result["status"], result["id"]) == ("PASS", "openvino/forward/inference/net.xml/eager/fp32/cpu/b1")


@pytest.mark.model
def test_multiply_adds_match_a_count_by_hand():
    from veribench.benchmarks.openvino.compiled import core
    from veribench.benchmarks.openvino.inspection import _layers, _work_by_type

    import numpy as np
    import openvino as ov
    from openvino import opset13 as ops

    def ones(*shape):
        return ops.constant(np.random.default_rng(0).random(shape, np.float32))

    pixels = ops.parameter([2, 3, 8, 8], np.float32)
    features = ops.convolution(pixels, ones(16, 3, 3, 3), [1, 1], [0, 0], [0, 0], [1, 1])
    logits = ops.matmul(ops.reshape(features, [2, -1], False), ones(16 * 36, 10), False, False)
    compiled = core().compile_model(ov.Model(logits, [pixels]), "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    assert _work_by_type(_layers(compiled)) == {"fp32": 2 * 16 * 36 * 27 + 2 * 10 * 16 * 36}


@pytest.mark.model
def test_a_stateful_model_is_reset_and_a_capped_thread_count_is_reported(bench):
    import numpy as np
    import openvino as ov
    from openvino import opset13 as ops

    x = ops.parameter([1, 4], np.float32, name="x")
    total = ops.add(ops.read_value(ops.constant(np.zeros((1, 4), np.float32)), "total"), x)
    ov.save_model(ov.Model([ops.result(total)], [ops.assign(total, "total")], [x]), "sum.xml")
    outcome = bench("--model", "sum.xml", "--precision", "bf16", "--threads", 10_000, *BRIEF)
    (result,) = outcome.passed()
    assert f"(threads={result['ran']['threads']}, asked 10000)" in outcome.out


@pytest.mark.model
def test_a_transformer_is_recognised_however_it_was_exported():
    from veribench.benchmarks.openvino.conversions import _is_transformer

    import openvino as ov
    import torch

    layer, tokens = torch.nn.Sequential(torch.nn.TransformerEncoderLayer(16, 2, 32)).eval(), torch.ones(5, 1, 16)
    torch.onnx.export(layer, (tokens,), "old.onnx", dynamo=False, opset_version=14)
    forms = [ov.Core().read_model("old.onnx"), ov.convert_model(layer, example_input=tokens)]
    assert list(map(_is_transformer, [*forms, ov.Core().read_model(built("files") / "fixed.onnx")])) == [
        True,
        True,
        False,
    ]


@pytest.mark.parametrize(
    ("flags", "system", "reason"),
    [
        ("", made_up_system(card()), None),
        ("--precision bf16", made_up_system(), None),
        (
            "--device cuda --precision fp32",
            made_up_system(card()),
            "OpenVINO has no device cuda:0; it runs on cpu, gpu, npu",
        ),
        ("--device gpu:7 --precision fp16", made_up_system(), "OpenVINO finds no device gpu:7 here"),
        ("--device npu:7 --precision fp32", made_up_system(), "OpenVINO finds no device npu:7 here"),
        ("--precision int8_dynamic", made_up_system(), "int8_dynamic is for PyTorch and ONNX Runtime; OpenVINO runs"),
        ("--precision int8", made_up_system(without=["nncf"]), "Run `pip install nncf`"),
        ("", made_up_system(without=["openvino"]), "Run `pip install openvino`"),
    ],
)
def test_unsupported_devices_precisions_and_missing_packages_are_skipped(flags, system, reason):
    (cell,) = plan(f"--model resnet18 --weights random --framework openvino --batch_size 1 {flags}", system).cells
    assert reason in cell.skip if reason else (cell.skip, cell.spec.device) == (None, "cpu")

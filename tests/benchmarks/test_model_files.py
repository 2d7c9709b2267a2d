"""A user's own PyTorch and ONNX files: which backend runs each, and what is skipped or refused."""

import importlib
import json
import shutil
from pathlib import Path

from veribench.core.common.errors import UsageError

import pytest

from helpers import CPU, plan
from tiny_models import built

SHAPE = ["--shape", "B,3,16,16"]
PICKLE = "my model, é.pt"


@pytest.fixture
def files():
    return built("files")


@pytest.mark.model
def test_each_kind_of_file_runs_on_its_own_backend(bench, files):
    names = [PICKLE, "script.pt", "program.pt2", "dynamic.onnx", "says_fp32.onnx", "says_fp32.pt"]
    results = bench(
        "--model",
        *(f"~/{name}" for name in names),
        *SHAPE,
        "--batch_size",
        3,
        *CPU,
        env={"HOME": files, "USERPROFILE": files},
    ).passed()
    assert [(r["model"], r["framework"], r["ran"]["precision"], r["check_level"]) for r in results] == [
        (PICKLE, "pytorch", "fp32", "finite"),
        ("script.pt", "pytorch", "fp32", "finite"),
        ("program.pt2", "pytorch", "fp32", "finite"),
        ("dynamic.onnx", "onnx", "fp32", "finite"),
        ("says_fp32.onnx", "onnx", "int8_dynamic", "finite"),
        ("says_fp32.pt", "pytorch", "bf16", "finite"),
    ]
    with_sidecar = sum(path.stat().st_size for path in files.glob("dynamic.onnx*"))
    assert results[3]["metrics"]["disk_gb"] == pytest.approx(with_sidecar / 1e9)


@pytest.mark.model
@pytest.mark.parametrize(("name", "frameworks"), [(PICKLE, ["pytorch", "onnx"]), ("dynamic.onnx", ["onnx"])])
def test_converted_models_are_checked_against_the_original(bench, files, name, frameworks):
    before = sorted(files.iterdir())
    words = ["--framework", *frameworks, "--precision", "fp16", "int8", "int8_dynamic"]
    for result in bench("--model", files / name, *SHAPE, *words, *CPU).passed():
        assert (result["check_level"], result["metrics"]["parity_relative_error"] > 0) == ("parity", True)
        if result["precision"] == "int8":
            assert result["ran"]["precision_shares"]["int8"] > 0.99
            assert "calibrated on noise" in " ".join(result["warnings"])
    assert sorted(files.iterdir()) == before


@pytest.mark.model
@pytest.mark.skipif(not shutil.which("g++"), reason="Inductor needs a C++ compiler")
def test_compiled_variants_pass_parity_and_the_aot_package_runs_as_a_model(bench, files):
    results = bench("--model", files / PICKLE, *SHAPE, "--variant", "channels_last", "compile", "aot", *CPU).passed()
    assert [result["ran"]["evidence"] for result in results] == ["observed", "configured", "configured"]
    assert [(r["check_level"], "compile_s" in r["metrics"]) for r in results] == [("parity", True)] * 3
    package, other_batch = bench("--model", results[2]["model_file"], *SHAPE, "--batch_size", 1, 64, *CPU).results
    assert (package["status"], other_batch["reason"]) == ("PASS", "the package is fixed at batch 1")
    assert (package["precision"], package["check_level"]) == ("native", "finite")


@pytest.mark.model
@pytest.mark.parametrize(
    ("name", "words", "reason"),
    [
        ("fixed.onnx", ["--batch_size", 1], "fixed at batch 2"),
        ("fixed.pt2", ["--batch_size", 1], "fixed at batch 2"),
        ("any_size.onnx", [], "no size for height and width; give --shape image=B,3,HEIGHT,WIDTH"),
        ("says_fp32.onnx", ["--precision", "fp32"], "the file is int8_dynamic"),
        ("dynamic.onnx", ["--variant", "pruned"], "needs a PyTorch module"),
        ("program.pt2", ["--variant", "cuda_graph"], "needs a cuda device"),
    ],
)
def test_a_setting_that_a_file_cannot_support_is_skipped(files, name, words, reason):
    (cell,) = plan(["--model", files / name, *words]).cells
    assert reason in cell.skip


@pytest.mark.model
def test_a_fixed_graph_sets_the_batch_size_and_each_shape_is_a_cell(files):
    assert [(cell.spec.batch_size, cell.skip) for cell in plan(["--model", files / "fixed.onnx"]).cells] == [(2, None)]
    cells = plan(["--model", files / "any_size.onnx", "--shape", "B,3,16,16", "Bx3x32x8"]).cells
    assert [(cell.id.rpartition("/")[2], cell.skip) for cell in cells] == [
        ("shape=Bx3x16x16", None),
        ("shape=Bx3x32x8", None),
    ]


@pytest.mark.model
@pytest.mark.parametrize(
    ("name", "words", "cause"),
    [
        ("weights.pt", [], "is a state_dict.*--architecture"),
        ("checkpoint.pt", [], "is a training checkpoint"),
        (PICKLE, [], "does not tell its inputs"),
        (PICKLE, ["--shape", "B,3,two"], "'two' is neither"),
        ("dynamic.onnx", ["--shape", "B,3,99,16"], "has the shape N,3,16,16"),
        ("dynamic.onnx", ["--shape", "imag=B,3,16,16"], "Did you mean image"),
    ],
)
def test_a_file_that_cannot_run_as_given_is_explained(files, name, words, cause):
    with pytest.raises(UsageError, match=cause):
        plan(["--model", files / name, *words])


@pytest.mark.model
def test_a_damaged_onnx_file_is_named(files, tmp_path):
    (tmp_path / "cut.onnx").write_bytes((files / "fixed.onnx").read_bytes()[:9000])
    shutil.copy(files / "dynamic.onnx", tmp_path)
    for name, cause in {"cut.onnx": "truncated", "dynamic.onnx": "dynamic.onnx.data, which is not beside it"}.items():
        with pytest.raises(UsageError, match=cause):
            plan(["--model", tmp_path / name])


@pytest.mark.parametrize(
    ("content", "cause"),
    [(b"", "is empty"), (b"version https://git-lfs.github", "LFS pointer"), (b"PK\3\4", "truncated")],
)
def test_a_broken_model_file_is_named(tmp_path, content, cause):
    (tmp_path / "best.pt").write_bytes(content)
    with pytest.raises(UsageError, match=cause):
        plan(["--model", tmp_path / "best.pt"])


@pytest.mark.model
def test_torchscript_and_pt2_files_with_constants_lists_frozen_weights_and_training_mode(bench, monkeypatch):
    import torch

    Path("strange_nets.py").write_text(
        "import torch\n"
        "class Listed(torch.nn.Module):\n"
        "    def forward(self, xs: list[torch.Tensor]):\n        return torch.stack(xs) @ xs[0]\n"
        "class Nested(torch.nn.LSTM):\n"
        "    def forward(self, both, times):\n        return super().forward(both['x'] + both['y'])[0] * times\n"
        "class Branching(torch.nn.Linear):\n"
        "    def forward(self, x):\n        return torch.linalg.eig(x[:, :1])[0].real\n"
        "def sticky():\n    torch.set_num_threads(2)\n    return torch.nn.Linear(8, 2)\n"
        "def odd():\n    return Branching(8, 8)\n"
    )
    monkeypatch.syspath_prepend(".")
    nets = importlib.import_module("strange_nets")
    torch.jit.script(nets.Listed()).save("listed.pt")
    sequence = {"x": torch.ones(50, 2, 8), "y": torch.ones(50, 2, 8)}
    torch.export.save(torch.export.export(nets.Nested(8, 2).eval(), (sequence, 3)), "nested.pt2")
    layers = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Dropout(), torch.nn.InstanceNorm1d(2))
    torch.jit.trace(layers[:2], torch.ones(2, 8), check_trace=False).save("training.pt")
    torch.jit.freeze(torch.jit.script(layers[:1].half().eval())).save("frozen.pt")
    shaped = [
        {"model": name, "shape": "B,8"} for name in ("listed.pt", "training.pt", "frozen.pt", "strange_nets:sticky")
    ]
    odd = {"model": "strange_nets:odd", "shape": "B,8", "framework": "onnx"}
    Path("c.json").write_text(json.dumps({"models": [*shaped, "nested.pt2", odd], "threads": 1}))
    outcome = bench("--config", "c.json", *CPU)
    assert outcome.statuses == ["PASS"] * 5 + ["FAIL"]
    listed, training, frozen, sticky, nested, odd = outcome.results
    assert [result["ran"].get("training_operators") for result in (listed, training)] == [None, ["dropout"]]
    assert (frozen["ran"]["precision"], sticky["ran"]["threads"], nested["batch_size"]) == ("fp16", 1, 2)
    assert "linalg_eig" in odd["reason"]
    assert "\\u001b" not in outcome.run_file.read_text()

"""A user's own model files, inputs and variants."""

import shutil

from veribench.core.common.errors import Skip, UsageError
from veribench.core.schema import Input
from veribench.utils.inputs.arrays import make_array
from veribench.utils.inputs.shapes import concrete_inputs

import numpy as np
import pytest

from helpers import BRIEF, ROOT, check, hub_model, plan
from tiny_models import built

CPU = ["--device", "cpu", *BRIEF]
SHAPE = ["--shape", "B,3,16,16"]
PICKLE = "my model, é.pt"
model = pytest.mark.model


@pytest.fixture
def files():
    return built("files")


@model
def test_every_kind_of_file_runs_where_it_belongs(bench, files):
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


@model
@pytest.mark.parametrize(("name", "frameworks"), [(PICKLE, ["pytorch", "onnx"]), ("dynamic.onnx", ["onnx"])])
def test_what_is_derived_is_checked_against_the_original(bench, files, name, frameworks):
    before = sorted(files.iterdir())
    words = ["--framework", *frameworks, "--precision", "fp16", "int8", "int8_dynamic"]
    for result in bench("--model", files / name, *SHAPE, *words, *CPU).passed():
        assert (result["check_level"], result["metrics"]["parity_relative_error"] > 0) == ("parity", True)
        if result["precision"] == "int8":
            assert result["ran"]["precision_shares"]["int8"] > 0.99
            assert "calibrated on noise" in " ".join(result["warnings"])
    assert sorted(files.iterdir()) == before


@model
@pytest.mark.skipif(not shutil.which("g++"), reason="Inductor needs a C++ compiler")
def test_compiled_variants_and_their_package(bench, files):
    results = bench("--model", files / PICKLE, *SHAPE, "--variant", "channels_last", "compile", "aot", *CPU).passed()
    assert [result["ran"]["evidence"] for result in results] == ["observed", "configured", "configured"]
    assert [(r["check_level"], "compile_s" in r["metrics"]) for r in results] == [("parity", True)] * 3
    package, other_batch = bench("--model", results[2]["model_file"], *SHAPE, "--batch_size", 1, 64, *CPU).results
    assert (package["status"], other_batch["reason"]) == ("PASS", "the package is fixed at batch 1")
    assert (package["precision"], package["check_level"]) == ("native", "finite")


@model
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
def test_what_a_file_cannot_do_is_a_skip(files, name, words, reason):
    (cell,) = plan(["--model", files / name, *words]).cells
    assert reason in cell.skip


@model
def test_a_graph_brings_its_own_batch_and_each_shape_is_a_cell(files):
    assert [(cell.spec.batch_size, cell.skip) for cell in plan(["--model", files / "fixed.onnx"]).cells] == [(2, None)]
    cells = plan(["--model", files / "any_size.onnx", "--shape", "B,3,16,16", "Bx3x32x8"]).cells
    assert [(cell.id.rpartition("/")[2], cell.skip) for cell in cells] == [
        ("shape=Bx3x16x16", None),
        ("shape=Bx3x32x8", None),
    ]


@model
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
def test_what_is_no_runnable_model_is_explained(files, name, words, cause):
    with pytest.raises(UsageError, match=cause):
        plan(["--model", files / name, *words])


@model
def test_a_damaged_onnx_file_is_named(files, tmp_path):
    (tmp_path / "cut.onnx").write_bytes((files / "fixed.onnx").read_bytes()[:9000])
    shutil.copy(files / "dynamic.onnx", tmp_path)
    for name, cause in {"cut.onnx": "truncated", "dynamic.onnx": "dynamic.onnx.data, which is not beside it"}.items():
        with pytest.raises(UsageError, match=cause):
            plan(["--model", tmp_path / name])


@model
def test_a_variant_that_changes_the_answer_fails_and_edited_code_is_not_cached(bench):
    source = (
        "import torch\n"
        "class Net(torch.nn.Linear):\n    def forward(self, x): return super().forward(x) * {}\n"
        "def build(width): return Net(width, 2)\n"
        "class Wrong:\n    def prepare(self, model): return lambda x: -model(x)\n"
    )
    words = ["--model", "mine:build", "--set", "kwargs.width=4", "--shape", "B,4", "--variant", "channels_last"]
    for factor in (1, 100):
        (bench.cwd / "mine.py").write_text(source.format(factor))
        good, bad = bench(*words, "mine.py:Wrong", *CPU).results
        assert (good["status"], bad["variant"]) == ("PASS", "Wrong")
        assert bad["reason"].startswith("check failed: parity (relative error 2,")


@model
@pytest.mark.parametrize("name", ["sweep.yaml", "own_model.toml"])
def test_the_examples_run(bench, name):
    hub_model("timm/resnet18.a1_in1k")
    outcome = bench("--config", ROOT / "docs" / "examples" / name, *CPU)
    for result in outcome.passed():
        if result["model"] == "resnet18":
            assert result["metrics"]["cameras_at_30_fps"] == pytest.approx(result["metrics"]["throughput"] * 0.03333)
    assert outcome.run["config"]["models"][-1]["inputs"][0]["name"] == "tokens"


@model
def test_any_hub_model_takes_a_forward_pass(bench):
    hub_model(repo := "distilbert/distilbert-base-uncased-finetuned-sst-2-english")
    (result,) = bench("--model", repo, "--use-case", "forward", "--precision", "int8_dynamic", *CPU).passed()
    assert (result["use_case"], result["ran"]["precision"]) == ("forward", "int8_dynamic")


@model
def test_int8_on_resnet50_says_how_much_it_covers(bench):
    hub_model("timm/resnet50.a1_in1k")
    outcome = bench(
        "--model", "resnet50", "--precision", "fp32", "int8", "int8_dynamic", "--batch_size", 1, "--profile", *CPU
    )
    found = {(result["framework"], result["precision"]): result for result in outcome.passed()}
    dynamic = found["pytorch", "int8_dynamic"]["ran"]
    assert (dynamic["precision"], dynamic["precision_shares"]["int8"]) == ("fp32", pytest.approx(0.0005, abs=1e-5))
    assert "only 0.05% of the multiply-adds ran in int8" in outcome.out
    for framework in ("pytorch", "onnx"):
        static, plain = found[framework, "int8"], found[framework, "fp32"]
        assert (static["ran"]["precision"], static["check_level"]) == ("int8", "known_answer")
        assert static["metrics"]["weights_gb"] < 0.3 * plain["metrics"]["weights_gb"]
        assert "conv" in plain["profile"]["operators"][0]["name"].lower()
        assert (outcome.folder / plain["artifacts"]["trace"]).stat().st_size > 1000


@model
def test_pruning_is_judged_by_the_known_answer_and_on_many_rows(bench):
    hub_model("timm/resnet18.a1_in1k")
    outcome = bench("--model", "resnet18", "--variant", "pruned", "pruned_structured", "--batch_size", 1, *CPU)
    assert outcome.statuses == ["PASS", "FAIL"] * 2
    for sparse, narrow in (outcome.results[:2], outcome.results[2:]):
        assert sparse["metrics"]["parity_relative_error"] > 0.001
        assert sparse["metrics"]["parity_rows"] > 1
        assert narrow["metrics"]["parameters"] < 0.6 * sparse["metrics"]["parameters"]
        assert not check(narrow, "known_answer")["passed"]
    assert "pruning changed no shapes" in outcome.out


@pytest.mark.parametrize(
    ("fields", "values"),
    [
        ({"value": 0}, {0}),
        ({"dtype": "int64"}, {0, 1}),
        ({"dtype": "int64", "name": "attention_mask"}, {1}),
        ({"dtype": "long", "range": [5, 7]}, {5, 6, 7}),
    ],
)
def test_made_up_values(fields, values):
    assert set(make_array(Input(shape=[4, 50], **fields), 0).flat) == values


def test_real_data_gives_the_shape_and_fills_the_batch(tmp_path):
    np.savez(file := tmp_path / "data.npz", ids=np.arange(6).reshape(3, 2), other=np.zeros(1))
    (resolved,), _ = concrete_inputs([], [Input(name="ids", file=str(file))], 4, has_graph=False)
    assert make_array(resolved, 0).tolist() == [[0, 1], [2, 3], [4, 5], [0, 1]]
    with pytest.raises(UsageError, match="holds ids, other"):
        concrete_inputs([], [Input(name="x", file=str(file))], 4, has_graph=False)
    with pytest.raises(Skip, match="write B for the batch"):
        concrete_inputs([], [Input(shape="1,3")], 4, has_graph=False)


def test_given_inputs_replace_guesses_and_the_batch_may_come_second():
    (ids,), _ = concrete_inputs([Input(name="ids", shape="B,4", range=(0, 9))], [Input(name="ids", value=0)], 1, False)
    assert (ids.range, ids.value) == (None, 0)
    graph = [Input.model_construct(name="x", shape=[10, "batch", 8])]
    assert concrete_inputs(graph, [Input(shape="10,B,8")], 2, has_graph=True)[1] == {"batch": 2}


@model
def test_stock_layers_keywords_and_inputs_changed_in_place(bench):
    import torch

    class Keywords(torch.nn.Module):
        def forward(self, x, *, y):
            return x @ y.T

    torch.save(torch.nn.TransformerEncoderLayer(8, 2, 16), bench.cwd / "layer.pt")
    torch.save(torch.nn.Sequential(torch.nn.SiLU(inplace=True), torch.nn.Linear(8, 2)), bench.cwd / "in_place.pt")
    program = torch.export.export(Keywords(), (torch.ones(1, 8),), {"y": torch.ones(1, 8)})
    torch.export.save(program, bench.cwd / "keywords.pt2")
    names = ["layer.pt", "in_place.pt", "keywords.pt2"]
    assert len(bench("--model", *names, "--shape", "B,8", "--variant", "channels_last", *CPU).passed()) == 3

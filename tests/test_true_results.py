"""A result says what really ran, of one model, and no more than was checked."""

import csv
import shutil
from pathlib import Path

from veribench import api
from veribench.benchmarks.onnx.files import onnx_files
from veribench.core.analysis.ranking.rankings import rankings
from veribench.core.harness import InferenceHarness, Validator
from veribench.core.schema import Ran
from veribench.utils.options.documents import TEXT_KEYS
from veribench.utils.options.request import Config
from veribench.utils.reports.conclusion import verdict
from veribench.utils.reports.files import flat
from veribench.utils.reports.tables import labels_of

import numpy as np
import pytest

from helpers import BRIEF, TOY, hub_model, measure_here, plan, posix_only, toy_that_also, wait_until
from simulate import result
from tiny_models import built, save_product

CPU = ["--device", "cpu", *BRIEF]
model = pytest.mark.model


@pytest.mark.parametrize(
    ("file", "statement"),
    [
        ("mine.py", "count == 2 and open(__file__, 'a').write('X = 2')"),
        ("layers/inner.py", "import layers; count == 2 and open(layers.inner.__file__, 'a').write('X = 2')"),
        ("model.onnx", "count == 2 and open('model.onnx', 'w').write('new')"),
        ("layers/net.pt", "count == 2 and Path(__file__).parent.joinpath('layers', 'net' + '.pt').write_text('new')"),
    ],
)
def test_a_file_replaced_in_mid_run_is_not_pooled(bench, file, statement):
    Path("model.onnx").write_text("old")
    Path("layers").mkdir()
    Path("layers/__init__.py").write_text("from . import inner")
    Path("layers/inner.py").touch()
    Path("layers/net.pt").touch()
    found = bench(*toy_that_also(statement), "--rounds", 3).result
    assert (found["status"], found["fault"], len(found["rounds"])) == ("FAIL", "model changed", 1)
    assert f"{Path(file)} was edited" in found["reason"]


@pytest.mark.parametrize(
    "statement",
    ["open('checkpoint.pt', 'w').write(str(count))", "count == 2 and open(__file__, 'a').write('# a comment')"],
)
def test_a_scripts_own_output_and_a_comment_change_no_model(bench, statement):
    Path("checkpoint.pt").write_text("from an earlier run")
    assert len(bench(*toy_that_also(statement), "--rounds", 3).passed()[0]["rounds"]) == 3


def test_a_script_may_rebuild_its_file_for_each_batch(bench):
    Path("engine.onnx").write_text("1")
    rebuild = "(f := Path('engine.onnx')).read_text() == str(self.batch_size) or f.write_text(str(self.batch_size))"
    results = bench(*toy_that_also(rebuild), "--rounds", 3, "--batch_size", 1, 2).passed()
    assert [len(each["rounds"]) for each in results] == [3, 3]


@posix_only
def test_resuming_measures_again_the_rounds_of_a_file_that_a_script_loads(bench):
    Path("model.onnx").write_text("old")
    words = toy_that_also("self.args.ms = {'old': 0.1, 'new': 20}[Path('model.onnx').read_text()]")
    process = bench.start(*words, "--rounds", 3, "--script-args", "--fault hang --from-load 3")
    wait_until(Path("pids").exists)
    process.terminate()
    bench.wait(process)
    Path("mended").touch()
    Path("model.onnx").write_text("new")
    (resumed,) = bench("--resume", "last").passed()
    assert [min(round_["samples_ms"]) >= 20 for round_ in resumed["rounds"]] == [True] * 3


@model
@posix_only
def test_a_model_file_is_one_model_in_mid_run_and_on_resuming(bench):
    def start():
        process = bench.start(
            "--model", save_product(bench.cwd / "model.onnx", np.eye(4)), "--rounds", 500, "--iterations", 2
        )
        wait_until(lambda: any(b'"report"' in path.read_bytes() for path in bench.folder.glob("logs/*/journal.jsonl")))
        return process

    process = start()
    save_product(bench.cwd / "new.onnx", np.ones((4, 400))).replace("model.onnx")
    assert bench.wait(process).result["fault"] == "model changed"
    process = start()
    process.terminate()
    bench.wait(process)
    save_product(bench.cwd / "model.onnx", np.ones((4, 400)))
    refused = bench("--resume", "last")
    assert (refused.code, "model.onnx was edited" in refused.err) == (2, True)


@model
def test_a_constants_sidecar_is_part_of_the_model(bench):
    outside = {"save_as_external_data": True, "location": "w.bin", "size_threshold": 0, "convert_attribute": True}
    good = save_product(bench.cwd / "good" / "model.onnx", np.eye(32), **outside)
    bad = shutil.copytree(good.parent, bench.cwd / "bad") / "model.onnx"
    np.full(32 * 32, np.nan, np.float32).tofile(bad.with_name("w.bin"))
    plain, quantized, *others = bench("--model", good, bad, "--precision", "fp32", "int8_dynamic", *CPU).results
    assert [each["status"] for each in (plain, quantized, *others)] == ["PASS", "PASS", "FAIL", "FAIL"]
    assert plain["metrics"]["disk_gb"] * 1e9 == pytest.approx(good.stat().st_size + 32 * 32 * 4)
    assert plain["weights_digest"] != others[0]["weights_digest"]


@model
def test_an_onnx_file_is_read_without_its_weights_and_loses_nothing_else(tmp_path):
    from veribench.benchmarks.onnx.skeleton import load_skeleton, tensors_in

    import onnx

    def without_weights(whole):
        for tensor in tensors_in(whole):
            tensor.ClearField("raw_data")
        return whole

    product = onnx.load(save_product(tmp_path / "inner.onnx", np.eye(500))).graph
    branch = onnx.helper.make_node("If", ["c"], ["y"], then_branch=product, else_branch=product, thresholds=[0.5] * 999)
    onnx.save(nested := onnx.helper.make_model(onnx.helper.make_graph([branch], "g", [], [])), tmp_path / "nested.onnx")
    for path in (tmp_path / "nested.onnx", built("files") / "fixed.onnx"):
        assert load_skeleton(path).ByteSize() < path.stat().st_size / 2
        assert without_weights(load_skeleton(path)) == without_weights(onnx.load(path))
    onnx.save(
        nested, tmp_path / "outside.onnx", save_as_external_data=True, location="deep.bin", convert_attribute=True
    )
    assert [path.name for path in onnx_files(tmp_path / "outside.onnx")] == ["outside.onnx", "deep.bin"]


@model
def test_a_model_compared_with_itself_is_only_finite(bench):
    words = ["--model", "resnet18", "--weights", "random", "--framework", "pytorch", "--batch_size", 1]
    results = bench(*words, "--variant", "eager", "channels_last", *CPU).passed()
    assert [each["check_level"] for each in results] == ["finite", "parity"]


def test_a_reference_of_nans_is_not_called_zero():
    v = Validator(0.1)
    assert not v.expect_close("parity", np.ones(3), np.full(3, np.nan))
    assert v.checks[0].detail == "the output or the reference is NaN or infinite"


def test_the_best_cell_is_named_by_what_ran():
    def cell(precision, ms, ran):
        return result(precision, [ms, ms * 1.01], precision=precision, ran=ran, metrics={"throughput": 1000 / ms})

    slow = cell("fp32", 20, Ran(precision="fp32", device="cpu", evidence="observed"))
    fast = cell("int8_dynamic", 10, Ran(precision="fp32", device="cpu", evidence="configured"))
    (ranking,) = rankings([slow, fast])
    lines = verdict(ranking, None)
    assert lines[0].startswith("Best latency: python fp32 (asked int8_dynamic, configured) cpu b1")
    assert [(labels_of(each)["Precision"], flat(each)["precision_evidence"]) for each in (slow, fast)] == [
        ("fp32", "observed"),
        ("fp32 (asked int8_dynamic, configured)", "configured"),
    ]


@pytest.mark.parametrize(
    "held", [lambda session: session, lambda session: {"session": session}, lambda session: (1, session)]
)
def test_a_scripts_cuda_session_is_not_labelled_cpu(held):
    class Session:  # a stand-in, since the real provider needs a GPU
        def get_providers(self):
            return ["CUDAExecutionProvider", "CPUExecutionProvider"]

        def get_provider_options(self):
            return {"CUDAExecutionProvider": {"device_id": "1"}}

    class Mine(InferenceHarness):
        prepare_inputs = run_step = lambda *_: 1.0

        def load_model(self):
            return held(Session())

        def validate_result(self, model, inputs, output, v):
            v.expect_finite("finite", output)

    found = measure_here(Mine)
    assert (found.status, labels_of(found)["Device"]) == ("PASS", "cuda:1 (asked cpu, configured)")
    assert "other device: asked for cpu, but this is a figure for cuda:1" in found.warnings


def test_recorded_metrics_are_shown_and_overwrite_nothing(bench):
    records = "v.record('precision', 0.93); v.record('throughput', 7); v.record('top1', 71.5, '%', 'higher')"
    Path("mine.py").write_text(
        TOY.read_text().replace('v.expect_finite("sum", output)', f'v.expect_finite("sum", output); {records}')
    )
    outcome = bench("--script", "mine.py", *BRIEF)
    with outcome.run_file.with_suffix(".csv").open(newline="") as file:
        (row,) = csv.DictReader(file)
    frame = api.dataframe(api.load(outcome.run_file))
    assert (row["precision"], row["recorded_precision"], frame["precision"][0]) == ("fp32", "0.93", "fp32")
    assert (float(row["throughput"]), row["recorded_throughput"]) == (
        pytest.approx(1000 / float(row["latency_mean_ms"])),
        "7",
    )
    assert outcome.result["recorded"] == {"top1": {"unit": "%", "direction": "higher"}}
    assert (row["precision_evidence"], "fp32 (unverified)" in outcome.out) == ("unverified", True)
    for text in (outcome.out, *(outcome.run_file.with_suffix(kind).read_text() for kind in (".md", ".html"))):
        assert [part for part in ("top1 (%)", "71.5", "0.930") if part not in text] == []


VARIANTS = """
import torch

class Net(torch.nn.Module):
    def __init__(self, nested=False):
        super().__init__()
        self.head = torch.nn.Linear(4, 2)
        if nested:
            self.model = torch.nn.Sequential(torch.nn.Identity())

    def forward(self, x, bias):
        return self.head(x) + bias

class Nested(Net):
    def __init__(self):
        super().__init__(nested=True)

HEADS = {"head"}

class ByName:
    def prepare(self, model):
        for layer in (layer for name, layer in model.named_modules() if name in HEADS):
            layer.weight.data *= 2
        return model

class Refuses:
    def prepare(self, model):
        if hasattr(model, "head"):
            raise RuntimeError("no kernel for this head")
        return model

class Direct:
    def prepare(self, model):
        assert isinstance(model, Net)
        model.head.weight.data *= 2
        return model

class Replaces:
    def prepare(self, model):
        model.head.weight.data *= 2
        return torch.jit.trace(model, example_kwarg_inputs=dict(zip(["bias", "x"], self.inputs)))

class Through:
    def prepare(self, model):
        model.model.head.weight.data *= 2
        return model
"""


@model
def test_a_variant_gets_the_users_module_and_never_our_wrapper(bench):
    Path("mine.py").write_text(VARIANTS)
    names = [f"mine.py:{name}" for name in ("Direct", "Replaces", "ByName", "Refuses", "Through")]
    words = ["--shape", "bias=B,2", "x=B,4", "--variant", *names, "--parity-bound", 10]
    everything = bench("--model", "mine.py:Net", "mine.py:Nested", *words, *CPU).results
    reasons = [each["reason"] for each in everything if each["status"] != "PASS"]
    causes = ["no kernel for this head", "no attribute 'model'", "no kernel for this head", "no attribute 'head'"]
    assert [cause in reason for cause, reason in zip(causes, reasons, strict=True)] == [True] * 4
    errors = [each["metrics"]["parity_relative_error"] for each in everything if each["status"] == "PASS"]
    assert (errors, errors[0] > 0.01) == ([pytest.approx(errors[0])] * 6, True)  # each doubled the weights, once


@model
def test_a_variant_gets_a_hub_classifier_itself(bench):
    Path("mine.py").write_text(
        "class Mine:\n    def prepare(self, model):\n        model.classifier.bias\n        return model"
    )
    hub_model(repo := "distilbert/distilbert-base-uncased-finetuned-sst-2-english")
    words = ["--framework", "pytorch", "--variant", "mine.py:Mine", "--batch_size", 2]
    assert bench("--model", repo, *words, *CPU).passed()[0]["check_level"] == "known_answer"


def test_ollama_takes_the_one_batch_that_it_has():
    assert [cell.spec.batch_size for cell in plan("--framework ollama --model tiny:1b --batch_size 1").cells] == [1]
    with pytest.raises(api.UsageError, match="--batch_size applies to no cell"):
        plan("--framework ollama --model tiny:1b --batch_size 2")


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("a.yaml", "tag: 1.10\nscript_args: [--x, yes, 0.10, 1234e56, 010]", []),
        ("a.yaml", "rounds: 1", ["--set", "tag=1.10", "script_args=[--x, yes, 0.10, 1234e56, 010]"]),
        ("a.toml", 'tag = 1.10\nscript_args = ["--x", "yes", 0.10, 1234e56, "010"]', []),
        ("a.json", '{"tag": 1.10, "script_args": ["--x", "yes", 0.10, 1234e56, "010"]}', []),
    ],
)
def test_text_in_a_config_stays_as_it_was_written(name, content, words):
    Path(name).write_text(content)
    found = plan(["--script", TOY, "--config", name, *words])
    assert (found.config["tag"], found.cells[0].spec.script_args) == ("1.10", ["--x", "yes", "0.10", "1234e56", "010"])


def test_null_is_a_word_in_a_list_and_nothing_elsewhere():
    Path("a.yaml").write_text("tag: null\ntimeout:\nscript_args: [--x, null, ~]")
    found = plan(["--script", TOY, "--config", "a.yaml"])
    assert (found.config.get("tag"), found.cells[0].spec.script_args) == (None, ["--x", "null", "~"])


def test_no_column_takes_anothers_place():
    row = flat(result("c", [1, 2], metrics={"precision": 0.9, "recorded_precision": 0.5}))
    assert [row[f"{'recorded_' * n}precision"] for n in range(3)] == ["fp32", 0.5, 0.9]


def test_only_text_is_kept_as_text():
    Path("a.yaml").write_text(
        "models:\n- {model: 'os:getcwd', name: 2.50, shape: 'B,2', kwargs: {name: 1.10, on: yes, 3: no}, "
        "runtime_options: {1.0: {threads: 2}}, rates: {tag: {per_sample: 2.50, unit: 1e3}}}"
    )
    with pytest.raises(api.UsageError, match="kwargs"):
        plan("--config a.yaml")  # a keyword must be text
    Path("a.yaml").write_text(Path("a.yaml").read_text().replace(", on: yes, 3: no", ", deep: [yes]"))
    spec = plan("--config a.yaml").cells[0].spec
    assert (spec.model, spec.kwargs, spec.options_name) == ("2.50", {"name": 1.1, "deep": [True]}, "1.0")
    assert spec.rates["tag"].to_dict() == {"per_sample": 2.5, "unit": "1e3"}


def test_every_key_of_free_text_is_known_as_one():
    schema = Config.model_json_schema()

    def is_free_text(field):
        kinds = [each.get("items", each) for each in field.get("anyOf", [field]) if each.get("type") != "null"]
        return all(
            each == {"type": "string"} or (each.get("type") == "string" and "enum" not in each) for each in kinds
        )

    fields = [item for part in (schema, *schema["$defs"].values()) for item in part["properties"].items()]
    assert {name for name, field in fields if is_free_text(field)} == TEXT_KEYS - {"models"}

"""Config files, --set, and the Python API."""

import json
import re

from veribench import api
from veribench.core.common.errors import UsageError
from veribench.utils.options.documents import read_document
from veribench.utils.options.merge import json_schema
from veribench.utils.reports.reproduce import flags_of

import jsonschema
import pytest

from helpers import ROOT, TOY, plan
from simulate import result

CLEAN = "weights: random\nmodels:\n  - model: resnet18\n    framework: [onnx]\n    batch_size: [1, 4]\n"
EXAMPLES = [path for path in (ROOT / "docs" / "examples").iterdir() if path.suffix in (".yaml", ".toml")]


def ids(tmp_path, content, *words, name="sweep.yaml"):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return [cell.id for cell in plan(["--config", tmp_path / name, *words]).cells]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.YML", CLEAN.replace("\n", "\r\n").encode("utf-8-sig")),
        ("a.yaml", CLEAN.encode("utf-16")),
        ("a.yaml", CLEAN.replace("  ", "\xa0 ")),
        ("a.yaml", CLEAN.replace("batch_size: [1, 4]", "batch-size: 1, 4\n    threads:").replace("[onnx]", "onnx")),
        (
            "a.toml",
            'weights = "random"\n[[models]]\nmodel = "resnet18"\nframework = "onnx"\nbatch_size = [1, 4]'.encode(
                "utf-8-sig"
            ),
        ),
        (
            "a.json",
            '{"$schema": "x", "model": "resnet18", "weights": "random", "framework": "onnx", "batch_size": ["1", 4]}',
        ),
    ],
)
def test_a_config_reads_the_same_however_it_was_saved(tmp_path, name, content):
    assert ids(tmp_path, content, name=name) == ids(tmp_path, CLEAN)


@pytest.mark.parametrize(
    ("words", "batches"),
    [
        (["--set", "models.0.batch_size=[2,3]"], ["b2", "b3"]),
        (["--set", "models.resnet18.batch-size=010"], ["b10"]),
        (["--set", "batch_size=9"], ["b1", "b4"]),
        (["--set", "models.0.batch_size=2", "--batch_size", 8], ["b8"]),
    ],
)
def test_flags_beat_set_and_an_entry_beats_the_top_level(tmp_path, words, batches):
    assert [name.split("/")[7] for name in ids(tmp_path, CLEAN, *words)] == batches


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]\n" for n in range(1, 30))


@pytest.mark.parametrize(
    ("content", "words", "cause"),
    [
        (
            CLEAN.replace("batch_size", "batch_sizes"),
            [],
            "unknown key 'models.0.batch_sizes'. Did you mean batch_size?",
        ),
        (CLEAN.replace("4", "-4"), [], "models.0.batch_size.1: should be greater than 0, not -4"),
        (CLEAN + "    runtime_options: {a: {optimization_level: basik}}", [], "Did you mean basic?"),
        (CLEAN + "    runtime_options: {a: {compile: {}}}", [], "runtime_options.a applies to no cell"),
        (CLEAN + "    kwargs: {a: 1}", [], "kwargs applies to no cell"),
        (CLEAN + "weights: pretrained", [], "'weights' appears twice"),
        (CLEAN.replace("  - ", "\t- "), [], "in line 3. Indent with spaces"),
        (CLEAN + "trust_code: true", [], "cannot grant trust_code"),
        (CLEAN, ["--set", "trust-code=true"], "cannot grant trust_code"),
        (CLEAN, ["--set", "models.3.threads=1"], "models has no entry '3'"),
        (CLEAN, ["--set", "rounds"], "not of the form"),
        ("# nothing", [], "holds no settings"),
        ("a: &a [*a]", [], "aliases expand"),
        pytest.param(BOMB, [], "aliases expand", id="bomb"),
        pytest.param("#" * 2_000_000, [], "under 1 MB", id="huge"),
    ],
)
def test_errors_give_the_key_and_a_suggestion(tmp_path, content, words, cause):
    with pytest.raises(UsageError, match=re.escape(cause)):
        ids(tmp_path, content, *words)


def test_each_option_set_goes_to_the_frameworks_that_understand_it(tmp_path):
    sets = "{a: {compile: {mode: max-autotune}}, b: {provider: cpu, optimization_level: basic}, c: {threads: 1}}"
    found = ids(tmp_path, f"model: resnet18\nbatch_size: 1\nruntime_options: {sets}")
    assert [re.sub("/classification/inference/resnet18|/fp32/cpu/b1", "", name) for name in found] == [
        "pytorch/compile/options=a",
        "pytorch/eager/options=c/threads=1",
        "onnx/eager/options=b/provider=CPUExecutionProvider",
        "onnx/eager/options=c/threads=1",
    ]


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.name)
def test_the_resolved_config_and_each_cells_flags_ask_for_the_same_again(tmp_path, example):
    first = plan(["--config", example])
    assert ids(tmp_path, json.dumps(first.config), name="again.json") == [cell.id for cell in first.cells]
    for cell in first.cells:
        (again,) = plan(flags_of(result(cell.id, [], spec=cell.spec, **cell.spec.axes()))).cells
        labels = {"model", "variant"}
        assert again.spec.model_dump(exclude=labels) == cell.spec.model_dump(exclude=labels)


def test_the_shipped_schema_is_current_and_accepts_the_examples():
    shipped = json.loads((ROOT / "docs" / "config.schema.json").read_text())
    assert shipped["properties"].keys() == json.loads(json_schema())["properties"].keys()
    for example in EXAMPLES:
        jsonschema.validate(read_document(example), shipped)
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate({"models": [{"model": "x", "batch_sizes": [1]}]}, shipped)


class MyVariant:
    def prepare(self, model):
        return model


def test_the_api(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    run = api.run(script=TOY, batch_size=[1, 2], rounds=1, iterations=2, tag="mine")
    assert api.dataframe(run)[["batch_size", "status"]].values.tolist() == [[1, "PASS"], [2, "PASS"]]
    assert api.load("mine").results == run.results
    assert capsys.readouterr() == ("", "")
    (cell,) = api.plan(model="resnet18", framework="pytorch", batch_size=1, precision="fp32", variant=MyVariant)
    assert (cell.spec.variant, cell.spec.variant_source) == ("MyVariant", f"{__file__}:MyVariant")
    with pytest.raises(api.UsageError, match="Did you mean rounds"):
        api.plan(round=3)


def test_a_compile_set_leaves_the_other_variants_alone(tmp_path):
    config = "model: resnet18\nframework: pytorch\nbatch_size: 1\n"
    config += "variant: [eager, pruned]\nruntime_options: {a: {compile: {}}}"
    assert [name.split("/")[4] for name in ids(tmp_path, config)] == ["compile", "eager", "pruned"]


def test_the_model_flag_keeps_a_configs_settings(tmp_path):
    (tmp_path / "net.py").touch()
    config = "precision: int8\nshape: B,4\nmodels: [{model: 'net.py:make', batch_size: 3, kwargs: {eps: 1e-5, p: .5}}]"
    listed, added = ids(tmp_path, config, "--model", "net.py:make", f"{tmp_path / 'net.py'}:other")
    assert listed.endswith("int8/cpu/b3/shape=Bx4/kwargs=eps=1e-05,p=0.5")
    assert added.endswith("int8/cpu/b1/shape=Bx4")

"""Config files and --set: how they are read, merged and checked."""

import json
import re
from pathlib import Path

from veribench import api
from veribench.core.common.errors import UsageError
from veribench.utils.options.documents import TEXT_KEYS, read_document
from veribench.utils.options.merge import json_schema
from veribench.utils.options.request import Config
from veribench.utils.reports.reproduce import reproduce_flags

import jsonschema
import pytest

import onnx_graphs
from helpers import BRIEF, CPU, ROOT, TOY, hub_model, plan
from simulate import result

CLEAN = "weights: random\nmodels:\n  - model: resnet18\n    framework: [onnx]\n    batch_size: [1, 4]\n"
BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]\n" for n in range(1, 30))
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
def test_flags_override_set_and_a_model_entry_overrides_the_top_level(tmp_path, words, batches):
    assert [name.split("/")[7] for name in ids(tmp_path, CLEAN, *words)] == batches


def test_the_model_flag_keeps_a_configs_settings(tmp_path):
    (tmp_path / "net.py").touch()
    config = "precision: int8\nshape: B,4\nmodels: [{model: 'net.py:make', batch_size: 3, kwargs: {eps: 1e-5, p: .5}}]"
    listed, added = ids(tmp_path, config, "--model", "net.py:make", f"{tmp_path / 'net.py'}:other")
    assert listed.endswith("int8/cpu/b3/shape=Bx4/kwargs=eps=1e-05,p=0.5")
    assert added.endswith("int8/cpu/b1/shape=Bx4")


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


def test_a_compile_set_leaves_the_other_variants_alone(tmp_path):
    config = "model: resnet18\nframework: pytorch\nbatch_size: 1\n"
    config += "variant: [eager, pruned]\nruntime_options: {a: {compile: {}}}"
    assert [name.split("/")[4] for name in ids(tmp_path, config)] == ["compile", "eager", "pruned"]


@pytest.mark.model
def test_a_model_entry_may_name_a_script(bench):
    Path("conf").mkdir()
    Path("conf/mine.py").write_text((ROOT / "tests/scripts/toy.py").read_text())
    entries = [{"script": "mine.py", "name": "toy", "batch_size": [1, 2]}, {"model": onnx_graphs.product("m.onnx")}]
    Path("conf/c.json").write_text(json.dumps({"models": entries}))
    results = bench("--config", "conf/c.json", *BRIEF).passed()
    assert [(result["model"], result["batch_size"]) for result in results] == [("toy", 1), ("toy", 2), ("m.onnx", 1)]


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.name)
def test_the_resolved_config_and_each_cells_flags_reproduce_the_plan(tmp_path, example):
    first = plan(["--config", example])
    assert ids(tmp_path, json.dumps(first.config), name="again.json") == [cell.id for cell in first.cells]
    for cell in first.cells:
        (again,) = plan(reproduce_flags(result(cell.id, [], spec=cell.spec, **cell.spec.axes()))).cells
        labels = {"model", "variant"}
        assert again.spec.model_dump(exclude=labels) == cell.spec.model_dump(exclude=labels)


def test_the_shipped_schema_is_current_and_accepts_the_examples():
    shipped = json.loads((ROOT / "docs" / "config.schema.json").read_text())
    assert shipped["properties"].keys() == json.loads(json_schema())["properties"].keys()
    for example in EXAMPLES:
        jsonschema.validate(read_document(example), shipped)
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate({"models": [{"model": "x", "batch_sizes": [1]}]}, shipped)


@pytest.mark.model
@pytest.mark.parametrize("name", ["sweep.yaml", "own_model.toml"])
def test_the_example_configs_run(bench, name):
    hub_model("timm/resnet18.a1_in1k")
    outcome = bench("--config", ROOT / "docs" / "examples" / name, *CPU)
    for each in outcome.passed():
        if each["model"] == "resnet18":
            assert each["metrics"]["cameras_at_30_fps"] == pytest.approx(each["metrics"]["throughput"] * 0.03333)
    assert outcome.run["config"]["models"][-1]["inputs"][0]["name"] == "tokens"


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


def test_null_stays_text_in_a_list_and_means_unset_elsewhere():
    Path("a.yaml").write_text("tag: null\ntimeout:\nscript_args: [--x, null, ~]")
    found = plan(["--script", TOY, "--config", "a.yaml"])
    assert (found.config.get("tag"), found.cells[0].spec.script_args) == (None, ["--x", "null", "~"])


def test_only_text_fields_are_kept_as_written():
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


def test_text_keys_lists_every_free_text_field_of_the_schema():
    schema = Config.model_json_schema()

    def is_free_text(field):
        kinds = [each.get("items", each) for each in field.get("anyOf", [field]) if each.get("type") != "null"]
        return all(
            each == {"type": "string"} or (each.get("type") == "string" and "enum" not in each) for each in kinds
        )

    fields = [item for part in (schema, *schema["$defs"].values()) for item in part["properties"].items()]
    assert {name for name, field in fields if is_free_text(field)} == TEXT_KEYS - {"models"}

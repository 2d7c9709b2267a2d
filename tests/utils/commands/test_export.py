"""Only a proven model is exported, and exporting never loses a file."""

import hashlib
import json
import os
import shutil
import signal
from pathlib import Path

from veribench import api
from veribench.benchmark import main
from veribench.core.common.errors import UsageError
from veribench.core.schema import Run
from veribench.core.schema.quality import VERDICT_RULES_VERSION, Quality, QuantizationRecipe
from veribench.utils.commands import export_folder
from veribench.utils.commands.export_folder import check_folder, staged_export
from veribench.utils.reports.export_choice import export_choices
from veribench.utils.reports.model_card import reproduce_command

import numpy as np
import pytest

import onnx_graphs
import simulate
from export_helpers import card_of
from helpers import BRIEF, posix_only, wait_until
from onnx_graphs import node, noise, tensor

CARD = "".join(f"| {row} | {{}} |\n" for row in ("Speed", "Timed on", "Files", "Machine", "Run"))


def cell(name, ms, verdict=None, quantized=False, rules=VERDICT_RULES_VERSION, **spec):
    result = simulate.result(name, [ms] * 3)
    result.spec = result.spec.model_copy(update={"options_name": name} | spec)
    result.recipe = QuantizationRecipe(per_channel=True, reduce_range=False) if quantized else None
    if verdict:
        result.quality = Quality(verdict=verdict, limit=1, reference="fp32", data_digest="d", rules=rules)
    return result


@pytest.mark.parametrize(
    ("fastest", "why"),
    [
        (cell("quick", 1, "undecided"), "its quality is undecided"),
        (cell("quick", 1, quantized=True), "it is quantized, and was not scored on your own samples"),
        (cell("quick", 1, variant="pruned"), "it is pruned, and was not scored"),
        (cell("quick", 1, variant="Mine", variant_source="mine.py:Mine"), "a variant with other weights"),
        (cell("quick", 1, "kept", quantized=True, rules=1), "an earlier Veribench with weaker checks"),
    ],
)
def test_a_faster_cell_that_is_not_proven_is_passed_over(fastest, why):
    (choice,) = export_choices(Run(run_id="r", results=[fastest, cell("sure", 2, "kept", True), cell("slow", 3)]))
    (line,) = choice.ruled_out_sentences()
    assert (choice.winner.result.spec.options_name, "is faster, but" in line, why in line) == ("sure", True, True)
    (choice,) = export_choices(Run(run_id="r", results=[fastest]))
    assert choice.winner is None


@pytest.mark.model
def test_int8_is_exported_only_once_its_quality_is_kept_on_the_users_samples(bench):
    words = ["--model", onnx_graphs.product("m.onnx"), "--precision", "int8", "--export", "ship", *BRIEF]
    np.savez("few.npz", x=noise(30, 32))
    np.savez("many.npz", x=noise(600, 32))
    for data, advice in [([], "Measure it again with --data"), (["--data", "few.npz"], "samples would decide it")]:
        outcome = bench(*words, *data)
        assert (outcome.statuses, outcome.code, advice in outcome.out) == (["PASS"], 1, True)
        assert not Path("ship").exists()
    assert bench("--report", "last", "--export", "ship").code == 1
    with pytest.raises(UsageError, match="Nothing was exported"):
        api.export(api.load(), "ship")
    bench(*words, "--data", "many.npz").passed()
    assert "| Quality | kept: " in card_of("ship")


def export_by_hand(name, **files):
    with staged_export(name) as folder:
        for file, text in files.items():
            (folder / file).write_text(text)
        (folder / "README.md").write_text(CARD.format(1, 1, ", ".join(files), 1, 1))


def test_an_earlier_export_is_replaced_only_once_the_new_one_is_complete():
    export_by_hand("ship", old="first")
    with pytest.raises(ZeroDivisionError), staged_export("ship") as folder:
        (folder / "old").write_text(str(1 / 0))
    assert Path("ship/old").read_text() == "first"
    export_by_hand("ship", new="second")
    assert sorted(os.listdir("ship")) == ["README.md", "checksums.json", "new"]


def test_an_edited_export_is_not_replaced(bench):
    export_by_hand("ship", new="second")
    Path("ship/new").write_text("edited")
    outcome = bench("--model", onnx_graphs.product("m.onnx"), "--export", "ship")
    assert (outcome.code, "holds your own new" in outcome.err, bench.folder.exists()) == (2, True, False)


@pytest.mark.parametrize("others", [{}, {"README.md": "Our release."}, {"README.md": CARD.format(1, 1, "a", 1, 1)}])
def test_a_folder_with_the_users_own_checksums_is_not_taken_for_an_export(others):
    Path("release").mkdir()
    files = {"weights.bin": "the only copy"} | others
    for name, text in files.items():
        Path("release", name).write_text(text)
    digests = {name: hashlib.sha256(text.encode()).hexdigest() for name, text in files.items()}
    Path("release/checksums.json").write_text(json.dumps(digests, indent=2))
    with pytest.raises(UsageError, match="holds your own"):
        check_folder("release")


def contents(folder):
    return {str(path): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    "words",
    [
        "--model ship/model.onnx",
        "--model link.onnx",
        "--model m.onnx --reference ship/model.onnx",
        "--model m.onnx --data ship/val.npz",
        "--model m.onnx --set inputs.x.file=ship/val.npz",
        "--model m.onnx --output-dir ship/results",
    ],
)
def test_nothing_that_the_run_reads_is_replaced(words, capsys):
    with staged_export("ship") as folder:
        shutil.copy(onnx_graphs.product("m.onnx"), folder / "model.onnx")
        np.savez(folder / "val.npz", x=noise(9, 32))
        (folder / "README.md").write_text(CARD.format(1, 1, "model.onnx, val.npz", 1, 1))
    Path("link.onnx").symlink_to("ship/model.onnx")
    before = contents("ship")
    assert main([*words.split(), "--export", "ship"]) == 2
    assert ("--export would replace ship" in capsys.readouterr().err, contents("ship")) == (True, before)


@pytest.mark.parametrize("renames", [0, 1, 2])
def test_an_export_that_was_killed_while_moving_its_files_is_cleaned_up(monkeypatch, renames):
    export_by_hand("ship", old="first")
    rename, left = Path.rename, iter(range(renames))

    def dying(*paths):
        return rename(*paths) if next(left, None) is not None else 1 / 0

    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Path, "rename", dying)
        patch.setattr(export_folder, "_discard", lambda staging: None)  # as after a kill
        export_by_hand("ship", new="second")
    export_by_hand("ship", newer="third")
    assert sorted(os.listdir("ship")) == ["README.md", "checksums.json", "newer"]


@pytest.mark.model
def test_a_dry_run_writes_nothing_whatever_the_other_flags(bench):
    bench("--model", onnx_graphs.product("m.onnx"), *BRIEF).passed()
    next(bench.folder.glob("*.html")).unlink()
    before = contents(".")
    outcome = bench("--report", "last", "--dry-run", "--plots", "--export", "ship")
    assert (outcome.code, "Would export onnx m.onnx fp32" in outcome.out) == (0, True)
    assert main(["--resume", "last", "--dry-run", "--export", "ship"]) == 0
    assert [main([flag, "--dry-run"]) for flag in ("--doctor", "--dashboard")] == [2, 2]
    assert (contents("."), Path("ship").exists()) == (before, False)


@posix_only
@pytest.mark.model
def test_a_run_killed_during_its_export_resumes_it_from_any_folder(bench):
    process = bench.start("--model", onnx_graphs.product("m.onnx"), "--export", "ship", *BRIEF)
    wait_until(lambda: list(Path().glob("ship/.partial-*/model.onnx")))
    process.send_signal(signal.SIGKILL)
    run_file = bench.wait(process).run_file
    assert not Path("ship/model.onnx").exists()
    bench.cwd = Path("elsewhere").absolute()
    bench.cwd.mkdir()
    assert bench("--resume", os.path.relpath(run_file, bench.cwd)).code == 0
    assert (sorted(os.listdir("ship")), os.listdir("elsewhere")) == (["README.md", "checksums.json", "model.onnx"], [])
    shutil.rmtree("ship")
    assert (bench("--resume", run_file).code, Path("ship").exists()) == (0, False)  # its export was made
    assert (bench("--resume", run_file, "--export", "copy").code, os.listdir("elsewhere")) == (0, ["copy"])


@pytest.mark.model
def test_a_model_that_now_fails_keeps_its_earlier_export(bench):
    words = ["--model", onnx_graphs.product("a.onnx"), onnx_graphs.product("b.onnx"), *BRIEF, "--export"]
    bench(*words, "ship").passed()
    before = contents("ship")
    onnx_graphs.product("b.onnx", onnx_graphs.node("Div", ["h", "zero"], ["y"]), zero=np.float32(0))
    outcome = bench(*words, "ship")
    assert (outcome.code, contents("ship") == before) == (1, True)
    assert "No cell of b.onnx passed" in outcome.out + outcome.err
    assert bench("--report", "last", "--export", "new").code == 1 and Path("new/a.onnx/model.onnx").is_file()


@pytest.mark.model
def test_a_model_that_changed_after_the_run_is_not_exported():
    run = api.run(model=onnx_graphs.product("m.onnx"), rounds=1, iterations=2)
    onnx_graphs.save("m.onnx", [node("MatMul", ["x", "w"], ["y"])], [tensor("x", ["batch", 32])], w=noise(32, 32) * 2)
    with pytest.raises(UsageError, match="weights have changed since they were measured"):
        api.export(run, "ship")
    assert not Path("ship").exists()


def test_the_cards_command_names_a_hub_file_and_the_reference():
    result = simulate.result("fp32", [1] * 3)
    source = "/home/me/hub/models--Xenova--all-MiniLM-L6-v2/snapshots/0a1b/onnx/model_quantized.onnx"
    result.spec = result.spec.model_copy(update={"source": source, "reference": "/home/me/model.onnx"})
    assert "--model Xenova/all-MiniLM-L6-v2/onnx/model_quantized.onnx " in reproduce_command(result)
    assert " --reference model.onnx " in reproduce_command(result)

"""Rounds are never pooled across a change to the model's code or files."""

from pathlib import Path

import numpy as np
import pytest

from helpers import posix_only, toy_that_also, variant_of_the_toy, wait_until
from tiny_models import save_product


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
def test_resuming_repeats_the_rounds_if_a_file_that_the_script_loads_has_changed(bench):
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


@pytest.mark.model
@posix_only
def test_a_changed_model_file_fails_the_cell_and_cannot_be_resumed(bench):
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


@posix_only
def test_rounds_of_edited_code_are_not_pooled_by_resuming(bench):
    process = bench.start(*variant_of_the_toy(bench, "toy", "toy"), "--script-args", "--fault hang")
    wait_until((bench.cwd / "pids").exists)
    process.terminate()
    bench.wait(process)
    variant_of_the_toy(bench, "0.1))", "5))")
    assert "mine.py was edited" in bench("--resume", "last").err

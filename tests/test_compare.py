"""The compare command: its exit codes and errors, and the command that it suggests when a verdict is inconclusive."""

import json
import os
import subprocess
import sys
from pathlib import Path

from veribench import compare
from veribench.core.schema import Cpu, Spec, System
from veribench.utils.options.script_args import split_words

import pytest

from helpers import ROOT, linux_only, plan, posix_only
from made_up_runs import QUIET, result_on, scaled
from simulate import result, run


def test_other_hardware_is_refused_unless_allowed(cli):
    runs = [run(result("c", QUIET), system=System(machine=name, cpu=Cpu(name=name))) for name in ("old", "new")]
    code, _, err = cli("previous last", *runs)
    assert (code, "different hardware (CPU old -> new" in err) == (2, True)
    assert cli("previous last --allow-different-hardware")[0] == 0


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("previous last", "nothing could be compared: the runs have no cell in common"),
        ("last absent.json", "no such run file: absent.json"),
        ("last last --metric througput", "Did you mean throughput"),
        ("last", "give two runs"),
        ("--baseline x", "both --baseline and --candidate"),
        ("--history", "cannot read"),
    ],
)
def test_bad_usage_exits_with_code_2_and_names_the_cause(cli, words, cause):
    code, _, err = cli(words, run(result("a", QUIET)), run(result("b", QUIET)))
    assert (code, cause in err) == (2, True), err


def test_a_baseline_whose_cells_were_all_skipped_exits_with_code_2(cli):
    assert cli("previous last", run(result("c", [], status="SKIP")), run(result("c", QUIET)))[0] == 2


@posix_only
@pytest.mark.parametrize(
    ("start", "words", "cause"),
    [
        (b"", "huge huge", "not a Veribench run file: it begins with"),
        (b'{"format": 1', "huge huge", "not a file of under 2.0 GB"),
        (b"", "--history huge", "is over 64 MB, so it is not a history file"),
    ],
)
def test_a_huge_file_is_refused_without_being_read(cli, start, words, cause):
    Path("huge").write_bytes(start)
    os.truncate("huge", 3 * 10**9)
    code, _, err = cli(words)
    assert (code, cause in err) == (2, True), err


def test_an_unexpected_exception_prints_one_line_and_logs_the_traceback(cli, monkeypatch, tmp_path):
    monkeypatch.setattr(compare, "compare_runs", lambda *_: 1 / 0)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    code, _, err = cli("previous last", run(), run(run_id="2"))
    (line,) = err.splitlines()
    assert (code, line.startswith("error: unexpected ZeroDivisionError")) == (2, True)
    assert "Traceback" in Path(line.rpartition("The traceback is in ")[2]).read_text()


@linux_only
@pytest.mark.parametrize("words", [["--format", "text"], ["--format", "json"]])
def test_output_that_cannot_be_written_exits_with_code_2(words):
    stored = next((ROOT / "tests/data/format1").glob("run_*.json"))
    reading, writing = os.pipe()
    os.close(reading)
    with open("/dev/full", "wb") as full, open(writing, "wb") as closed:
        for output, cause in {full: "No space left on device", closed: "Broken pipe"}.items():
            command = [sys.executable, ROOT / "compare.py", stored, stored, *words]
            done = subprocess.run(
                command, stdout=output, stderr=subprocess.PIPE, text=True, env=os.environ | {"PYTHONUNBUFFERED": ""}
            )
            assert (done.returncode, done.stderr) == (2, f"error: cannot write to standard output: {cause}.\n")


def test_the_settling_command_measures_the_same_cell(cli):
    (cell,) = plan("--model resnet18 --framework onnx --batch_size 4 --threads 1 --weights random").cells
    runs = [run(result(cell.id, scaled([29, 30, 31.5], f), spec=cell.spec, **cell.spec.axes())) for f in (1, 1.06)]
    code, out, _ = cli("previous last --strict --format json", *runs)
    words = split_words(json.loads(out)["cells"][0]["settle"].partition("#")[0], "settle")
    (again,) = plan(words[words.index("--model") :]).cells
    assert (code, again.id) == (1, cell.id)
    assert again.spec.rounds > 3
    runs[1].results[0].spec = Spec(**dict(cell.spec) | {"python": "/new/python"})
    assert "--baseline" in cli("previous last", *runs)[1]


@pytest.mark.parametrize("medians", [[29, 30, 31.5], [20, 30, 45]])
def test_the_settling_command_keeps_the_metric(cli, medians):
    runs = [run(result_on("cpu", ms=[ms * factor for ms in medians])) for factor in (1, 1.06)]
    out = cli("previous last --metric latency_p50_ms --format json", *runs)[1]
    assert "--metric latency_p50_ms" in json.loads(out)["cells"][0]["settle"]

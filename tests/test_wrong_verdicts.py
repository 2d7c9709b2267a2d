"""Ways in which the gate could pass what it should fail, or fail for no verdict at all."""

import json
import os
import random
import shutil
import subprocess
import sys
from pathlib import Path

from veribench import benchmark, compare
from veribench.core.analysis.gate.history_steps import series_in, steps_in
from veribench.core.analysis.gate.stored_runs import Gate, compare_runs
from veribench.core.analysis.metrics.definitions import direction_in
from veribench.core.schema import Cell, Figure, Headline, Recorded, Round, Series, Spec, System
from veribench.core.schema.cell_id import cell_id
from veribench.utils.options.script_args import join
from veribench.utils.results import read_run
from veribench.utils.store.run_lookup import find_run

import pytest

from helpers import BRIEF, ROOT, TOY, card, linux_only, posix_only, read_history, wait_until
from simulate import entries, result, run

QUIET = [30, 30.1, 29.9]


@pytest.mark.parametrize(
    ("direction", "names"),
    [
        ("higher", "accuracy top1_accuracy val_accuracy_percent cosine_similarity tokens_per_sec Accuracy"),
        ("lower", "decode_ms step_p95_ms wall_time_s accuracy_loss word_error_rate ms_per_token kv_memory_gb"),
        (None, "top1_percent cosine_distance tok_s tokens_per_ms time_saved_ms neg_log_loss errors_per_sec f1"),
        (None, "free_memory_gb accuracy_drop lossless_share throughput_spread frames_dropped_per_sec terror"),
        (None, "time_to_accuracy drop_in_accuracy cost_per_throughput accuracy_per_parameters pruned_parameters"),
        ("lower", "time_to_first_token_ms latency_per_token_ms"),
    ],
)
def test_a_name_tells_a_direction_only_beyond_doubt(direction, names):
    assert {name: direction_in(name) for name in names.split()} == dict.fromkeys(names.split(), direction)


@pytest.mark.parametrize(
    ("before", "after", "verdict"),
    [(1, -50, "slower"), (-1, -1.2, "slower"), (-1, -1.01, "not_comparable"), (-5, 1, "not_comparable")],
)
def test_a_negative_metric_that_is_plainly_worse_fails(cli, before, after, verdict):
    code, out, _ = cli("previous last --metric reward", *(recording(v, "reward", "higher") for v in (before, after)))
    assert (code, verdict in out) == (1 if verdict == "slower" else 2, True)


def test_a_metric_that_has_become_nan_fails(bench, compare):
    for value in ("1", 'float("nan")'):
        check = 'v.expect_finite("sum", output)'
        Path("mine.py").write_text(TOY.read_text().replace(check, f"{check}; v.record('accuracy', {value})"))
        bench("--script", "mine.py", *BRIEF).passed()
    outcome = compare("previous", "last", "--metric", "accuracy", "--output-dir", bench.folder)
    assert (outcome.code, "accuracy is no longer a finite number" in outcome.out) == (1, True)


def recording(value, name="top1_percent", direction=None):
    return run(result("c", QUIET, metrics={name: value}, recorded={name: Recorded(direction=direction)}))


@pytest.mark.parametrize(
    ("before", "after", "code"),
    [
        (None, None, 2),
        ("higher", "higher", 1),
        (None, "higher", 1),
        ("higher", None, 1),
        ("lower", "lower", 0),
        ("higher", "lower", 2),
    ],
)
def test_a_fall_from_90_to_40_is_judged_by_the_declared_direction(cli, before, after, code):
    runs = recording(90, direction=before), recording(40, direction=after)
    found, _, err = cli("previous last --metric throughput top1_percent", *runs)
    assert (found, "top1_percent:higher or top1_percent:lower" in err) == (code, code == 2)


def write_history(runs):
    lines = [entry.to_json() for day, each in enumerate(runs) for entry in entries(each, day)]
    Path("benchmark_results/history.jsonl").write_text("\n".join(lines))


def test_the_history_asks_for_a_direction_too(cli):
    write_history([recording(0.01, "cosine_distance")] * 5 + [recording(0.5, "cosine_distance")] * 5)
    assert cli("--history --strict --metric cosine_distance")[0] == 2
    assert cli("--history --strict --metric cosine_distance:lower")[0] == 1
    write_history([recording(90)] * 5 + [recording(40, direction="higher")] * 5)
    assert cli("--history --strict --metric top1_percent")[0] == 1


def on(device, batch=1, model="m", precision="fp32", ms=QUIET):
    spec = Spec(framework="pytorch", model=model, device=device, batch_size=batch, precision=precision)
    return result(cell_id(spec), ms, spec=spec, **spec.axes())


@pytest.mark.parametrize(
    ("before", "after", "gpus_after", "code"),
    [
        ([on("cuda:0", ms=[2, 2, 2])], [on("cpu", ms=[40, 40, 40])], [card()], 1),
        ([on("cuda:0", 32, precision="bf16")], [on("cpu", 4)], [card()], 1),  # a CPU's defaults are others
        ([on("cuda:0", model="large")], [on("cpu", model="small")], [], 1),
        ([on("npu")], [on("cpu")], [card()], 1),
        ([on("cuda:0", 32)], [on("cuda:0", 4)], [card()], 0),
        ([on("cuda:0"), on("cpu")], [on("cpu")], [card()], 0),  # only left out
        ([on("cpu")], [on("cuda:0")], [card()], 0),
    ],
)
def test_losing_a_device_fails_though_other_cells_are_shared(cli, before, after, gpus_after, code):
    shared = result("shared", QUIET)
    systems = System(machine="m", gpus=[card()]), System(machine="m" if gpus_after else "without", gpus=gpus_after)
    found, out, _ = cli(
        "previous last", run(shared, *before, system=systems[0]), run(shared, *after, system=systems[1])
    )
    assert (found, "The device changed" in out) == (code, bool(code))


def test_a_stated_direction_changes_nothing_else(cli):
    def kernel(small, isolation):
        figures = {f"gflops[{n}]": Figure(kind="rate", unit="GFLOP/s", series=n, gated=True) for n in ("small", "big")}
        rounds = [
            Round(
                series={"small": Series(samples_ms=[ms * small]), "big": Series(samples_ms=[ms / 9])},
                memory={"peak_host_memory_gb": small},
                isolation=isolation,
            )
            for ms in QUIET
        ]
        return run(
            result("k", [], rounds=rounds, figures=figures, headline=Headline(name="gflops"), metrics={"gflops": 300})
        )

    code, out, _ = cli("previous last --metric gflops:higher", kernel(1, "fork"), kernel(2, "spawn"))
    assert (code, "gflops[small]" in out) == (1, True)
    code, _, err = cli("previous last --metric peak_host_memory_gb:lower")
    assert (code, "not compared between forked and fresh" in err) == (2, True)


@pytest.mark.parametrize("medians", [[29, 30, 31.5], [20, 30, 45]])
def test_the_settling_command_keeps_the_metric(cli, medians):
    runs = [run(on("cpu", ms=[ms * factor for ms in medians])) for factor in (1, 1.06)]
    out = cli("previous last --metric latency_p50_ms --format json", *runs)[1]
    assert "--metric latency_p50_ms" in json.loads(out)["cells"][0]["settle"]


def test_last_and_previous_pass_over_live_pairs_and_copies(tmp_path):
    def save(day, **fields):
        run_id = f"2026010{day}_000000"
        (path := tmp_path / f"run_{run_id}.json").write_text(run(run_id=run_id, started_at=run_id, **fields).to_json())
        return path

    renamed = save(1, tag="v1.json").rename(tmp_path / "run_best_99999999999.json")
    previous, last, live = save(2), save(3, tag="x" * 300), save(4, paired_with="other", tag="live-baseline")
    save(5, tag="live-candidate", pending=[Cell(id="killed before it named the other side", spec=Spec())])
    for name in ("run_20260103_000000 copy.json", "run_20260103_000000_2.json", "run_20990101_000000.json"):
        shutil.copy(last, tmp_path / name)
    shutil.copy(previous, tmp_path / "run_20260109_000000 (1).json")
    Path("v1.json").write_text('{"a config": "that happens to have the name of a tag"}')
    names = ["last", "previous", "live-baseline", "v1.json", "x" * 300]
    assert [find_run(name, tmp_path) for name in names] == [last, previous, live, renamed, last]


@posix_only
def test_killed_live_pairs_stay_live_pairs(compare, bench):
    side = join(["--script", str(TOY), "--script-args", "--fault hang"])
    process = compare.start("--baseline", f"{side} --tag a", "--candidate", f"{side} --tag b")
    wait_until((compare.cwd / "pids").exists)
    process.kill()
    compare.wait(process)
    first, second = map(read_run, sorted(compare.folder.glob("run_*.json")))
    assert (first.paired_with, second.paired_with) == (second.run_id, first.run_id)
    assert "one side of a live comparison" in bench("--resume", "b").err


LATIN = os.fsdecode(b"caf\xe9") if os.name == "posix" else "caf\udce9"
NESTED = "[" * 300 + "]" * 300


@posix_only
@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--tag", LATIN], r"the tag caf\xe9 is not UTF-8"),
        (["--script", f"{LATIN}/toy.py"], r"caf\xe9/toy.py is not UTF-8"),
        (["--script-args", f"--fault {LATIN}"], r"caf\xe9 is not UTF-8"),
        (["--script", "x" * 300], "File name too long"),
        (["--config", f"{'x' * 300}.yaml"], "File name too long"),
        (["--output-dir", "x" * 300], "File name too long"),
        (["--python", "x" * 300], "is not a Python interpreter"),
        (["--rounds", "9" * 400], "over the limit of 1,000,000,000"),
        (["--set", f"rounds={'9' * 400}"], "less than or equal to 1000000000"),
        (["--min-time", "1e308"], "less than or equal to 1000000000"),
        (["--set", f"kwargs.a={NESTED}"], "nested over 32 levels"),
        (["--set", f"kwargs.a={'[' * 50_000}"], "nested over 32 levels"),
        (["--set", f"kwargs{'.a' * 2000}=1"], "nested over 32 levels"),
        (["--script", "/dev/zero"], "is not a file of under 20 MB"),
    ],
    ids=lambda value: value[0] if isinstance(value, list) else "",
)
def test_odd_input_is_exit_2_with_its_cause(capsys, words, cause):
    if sys.platform == "linux":
        os.mkdir(LATIN)
        shutil.copy(TOY, LATIN)
    try:
        code = benchmark.main(["--script", str(TOY), *words])
    except SystemExit as refused:  # by argparse
        code = refused.code
    last_line = capsys.readouterr().err.splitlines()[-1]
    assert (code, cause in last_line, "unexpected" in last_line) == (2, True, False), last_line


@linux_only
def test_a_folder_with_a_latin_1_name_holds_results_but_no_model(bench):
    (folder := bench.cwd / LATIN).mkdir()
    assert (bench.toy("", "--output-dir", folder).code, len(list(folder.glob("run_*")))) == (0, 4)
    shutil.copy(TOY, folder)
    bench.cwd = folder
    outcome = bench("--script", "toy.py")
    assert (outcome.code, r"caf\xe9/toy.py is not UTF-8" in outcome.err) == (2, True)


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


def test_an_unexpected_exception_is_one_line_and_a_log(cli, monkeypatch, tmp_path):
    monkeypatch.setattr(compare, "compare_runs", lambda *_: 1 / 0)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    code, _, err = cli("previous last", run(), run(run_id="2"))
    (line,) = err.splitlines()
    assert (code, line.startswith("error: unexpected ZeroDivisionError")) == (2, True)
    assert "Traceback" in Path(line.rpartition("The traceback is in ")[2]).read_text()


@linux_only
@pytest.mark.parametrize("words", [["--format", "text"], ["--format", "json"]])
def test_output_that_cannot_be_written_is_no_verdict(words):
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


def test_the_quick_readers_agree_with_reading_the_whole_history(cli):
    rng = random.Random(0)

    def day(number):
        cells = [
            result(name, [ms * rng.uniform(0.97, 1.03) * (1.4 if number > 70 else 1) for ms in QUIET]) for name in "ab"
        ]
        return run(*cells, run_id=f"r{number}", started_at=f"2026-01-01T{number:06}")

    runs = list(map(day, range(120)))
    write_history(runs)
    lines = (path := Path("benchmark_results/history.jsonl")).read_text().splitlines() * 2
    path.write_text("\n".join(rng.sample(lines, len(lines))))  # as histories joined with `cat` are
    whole = list(read_history(path, pytest.fail))
    expected = compare_runs(runs[60], runs[65], Gate(), whole).model_dump(mode="json")["cells"]
    found = json.loads(cli("previous last --format json", runs[60], runs[65])[1])["cells"]
    assert [(c["method"], c["interval_percent"]) for c in found] == [
        ("rounds+history", c["interval_percent"]) for c in expected
    ]
    steps = [step.model_dump(mode="json") for series in series_in(whole) for step in steps_in(series, Gate())]
    assert (json.loads(cli("--history --format json")[1])["steps"], len(steps)) == (steps, 2)

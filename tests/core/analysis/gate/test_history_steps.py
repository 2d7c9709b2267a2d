"""Finding lasting steps in the history with compare.py --history."""

import json
import math
import random
from pathlib import Path

from veribench.core.analysis.gate.history_steps import change_points, find_changes, group_into_series
from veribench.core.analysis.gate.stored_runs import GateSettings, compare_runs
from veribench.core.schema import System

import pytest

from helpers import read_history
from made_up_runs import QUIET, run_that_records, scaled
from simulate import entries, result, run


@pytest.mark.parametrize(
    ("series", "edges"),
    [
        ([30] * 10 + [33] * 10, [10]),
        ([30] * 3 + [60] * 3, [3]),
        ([30] * 10 + [40] * 10 + [30] * 10, [10, 20]),
        ([30] * 10 + [31] * 10, []),
        ([30] * 10 + [90] + [30] * 10, []),
        ([30] * 10 + [90, 80] + [30] * 10, []),
        ([30] * 10 + [90, 90], []),
        ([90, 90] + [30] * 10, []),
        ([30] * 10 + [90] * 3, [10]),
        ([10] * 6 + [14, 10] + [13] * 6, [8]),
    ],
)
def test_lasting_steps_are_found_and_spikes_are_ignored(series, edges):
    assert change_points([math.log(ms) + 0.003 * (-1) ** i for i, ms in enumerate(series)], 5) == edges


def test_the_history_names_what_changed_at_a_step(cli, tmp_path):
    lines = []
    for day in range(16):
        for machine, slowdown in (("m1", 1.2 if day >= 10 else 1), ("m2", 5 if day == 4 else 2)):
            system = System(machine=machine, libraries={"torch": "2.15" if day >= 10 else "2.14"})
            lines += [e.to_json() for e in entries(run(result("c", scaled(QUIET, slowdown)), system=system), day)]
    (tmp_path / "benchmark_results" / "history.jsonl").write_text("\n".join([*lines, lines[0][:40]]))
    code, out, err = cli("--history --format json")
    (step,) = json.loads(out)["steps"]
    assert (code, step["machine"], step["run_id"], step["verdict"]) == (0, "m1", "day10", "slower")
    assert step["change_percent"] == pytest.approx(-100 / 6)
    assert "line 33" in err
    code, out, _ = cli("--history --strict")
    assert (code, "torch 2.14 -> 2.15" in out) == (1, True)


def write_history(runs):
    lines = [entry.to_json() for day, each in enumerate(runs) for entry in entries(each, day)]
    Path("benchmark_results/history.jsonl").write_text("\n".join(lines))


def test_the_history_needs_a_metrics_direction_too(cli):
    write_history([run_that_records(0.01, "cosine_distance")] * 5 + [run_that_records(0.5, "cosine_distance")] * 5)
    assert cli("--history --strict --metric cosine_distance")[0] == 2
    assert cli("--history --strict --metric cosine_distance:lower")[0] == 1
    write_history([run_that_records(90)] * 5 + [run_that_records(40, direction="higher")] * 5)
    assert cli("--history --strict --metric top1_percent")[0] == 1


def test_the_fast_readers_agree_with_reading_the_whole_history(cli):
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
    expected = compare_runs(runs[60], runs[65], GateSettings(), whole).model_dump(mode="json")["cells"]
    found = json.loads(cli("previous last --format json", runs[60], runs[65])[1])["cells"]
    assert [(c["method"], c["interval_percent"]) for c in found] == [
        ("rounds+history", c["interval_percent"]) for c in expected
    ]
    steps = [
        step.model_dump(mode="json")
        for series in group_into_series(whole)
        for step in find_changes(series, GateSettings())[0]
    ]
    assert (json.loads(cli("--history --format json")[1])["steps"], len(steps)) == (steps, 2)

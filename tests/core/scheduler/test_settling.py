"""Deciding close ranks with --settle, with real workers on a fake clock."""

import shlex
import shutil
from pathlib import Path

from veribench import api
from veribench.benchmark import main
from veribench.core.analysis.ranking.rankings import rank_run
from veribench.utils.reports.export_choice import export_choices
from veribench.utils.reports.progress import ProgressDisplay

import pytest

from helpers import SCRIPTS

MOODY = ["--script", "moody.py", "--rounds", 2, "--warmup", 0, "--iterations", 2]


@pytest.fixture(autouse=True)
def moody(outside_the_checkout):
    shutil.copy(SCRIPTS / "moody.py", "moody.py")


def test_contenders_are_dropped_as_they_lose(bench):
    outcome = bench(*MOODY, "--threads", 1, 2, 3, "--settle")
    run = api.load(output_dir=bench.folder)
    assert [(p.result.spec.threads, p.rank, p.lowest_rank) for p in rank_run(run)[0].places] == [
        (2, 1, None),
        (1, 2, 3),
        (3, 2, 3),
    ]
    assert [len(duel.log_ratios) for duel in run.duels] == [4] * len(run.duels)
    assert [choice.winner.result.spec.threads for choice in export_choices(run)] == [2]
    assert "In 4 live pairs" in outcome.out and "was 1.10x as fast as" in outcome.out
    assert "too close to call between" not in outcome.out and not run.contenders
    assert [len(line["rounds"]) for line in outcome.history] == [2, 2, 2]


def test_the_printed_command_settles_a_stored_run_unless_it_has_changed(bench, capsys):
    first = bench(*MOODY, "--threads", 1, 2)
    assert "Fastest: too close to call" in first.out
    words = shlex.split(first.out.partition("To decide it: python benchmark.py")[2].splitlines()[0])
    Path("resumed").touch()
    code = Path("moody.py").read_text()
    Path("moody.py").write_text(code + "edited = True\n")
    assert (main(words), "moody.py was edited" in capsys.readouterr().err) == (2, True)
    Path("moody.py").write_text(code)
    assert main([*words, "0.000001"]) == 0 and "too close to call" in capsys.readouterr().out
    assert main(words) == 0
    assert "Fastest: python moody (threads=2)" in first.run_file.with_suffix(".md").read_text()
    assert len(first.history) == 2


def test_a_wrong_answer_in_the_pairs_does_not_win(bench):
    outcome = bench(*MOODY, "--threads", 1, 2, "--settle", env={"WRONG_IN_PAIRS": 1})
    assert (outcome.code, outcome.statuses) == (1, ["FAIL", "PASS"]) and "in live pairs" in outcome.results[0]["reason"]
    assert [(line["spec"]["threads"], line["status"]) for line in outcome.history] == [(2, "PASS"), (1, "FAIL")]
    assert [choice.winner.result.spec.threads for choice in export_choices(api.load(output_dir=bench.folder))] == [2]


def test_a_leader_that_fails_in_one_of_its_duels_leaves_the_others_to_settle(bench):
    outcome = bench(*MOODY, "--threads", 1, 2, 3, "--settle", env={"WRONG_IN_PAIRS": 1})
    assert (outcome.code, outcome.statuses) == (1, ["FAIL", "PASS", "PASS"])
    assert outcome.results[0]["reason"].count("in live pairs") == 1 and len(outcome.history) == 3
    places = rank_run(api.load(output_dir=bench.folder))[0].places
    assert [(place.result.spec.threads, place.rank, place.lowest_rank) for place in places] == [
        (2, 1, None),
        (3, 2, None),
    ]


@pytest.mark.parametrize("words", ["--executor slurm", "--server http://127.0.0.1:1"])
def test_settling_is_refused_for_slurm_and_servers(words, capsys):
    assert (main(["--settle", *words.split()]), "--settle takes ranked cells" in capsys.readouterr().err) == (2, True)


def test_an_interrupt_keeps_the_pairs_so_far(monkeypatch, capsys):
    def interrupt_the_third(_, duel, cells):
        if len(duel.log_ratios) == 2:
            raise KeyboardInterrupt

    monkeypatch.setattr(ProgressDisplay, "pair_started", interrupt_the_third)
    assert main([*map(str, MOODY), "--threads", "1", "2", "--settle", "--export", "ship"]) == 130
    assert [len(duel.log_ratios) for duel in api.load().duels] == [2]
    assert "Nothing was exported" in capsys.readouterr().err and not Path("ship").exists()

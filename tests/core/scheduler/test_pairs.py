"""Live pairs of a baseline and a candidate, with real workers on a fake clock."""

import shutil
import subprocess
from pathlib import Path

from veribench import compare as compare_command
from veribench.core.scheduler import pairs
from veribench.utils.options.script_args import join_words
from veribench.utils.results import read_run

import pytest

from helpers import SCRIPTS, TOY, posix_only, strict_json, wait_until


def sides(old="", new="", extra=""):
    common = f"{join_words(['--script', str(SCRIPTS / 'scripted.py')])} --warmup 0 --iterations 4"
    return [
        *("--baseline", f'{common} --model A --script-args "{old}"'),
        *("--candidate", f'{common} --model B --script-args "{new}" {extra}'),
        *("--format", "json"),
    ]


def events(folder, kind):
    return [line.split()[1:] for line in (folder / "events").read_text().splitlines() if line.startswith(kind)]


@posix_only
def test_slices_alternate_while_the_other_worker_is_stopped(compare):
    outcome = compare(*sides(new="--ms 330"))
    (cell,) = strict_json(outcome.out)["cells"]
    assert (outcome.code, cell["verdict"], cell["pairs"]) == (1, "slower", 5)
    assert cell["change_percent"] == pytest.approx(-100 / 11)
    assert "".join(name for _, name in events(compare.cwd, "load")) == "ABBAABBAAB"
    assert len({pid for pid, _ in events(compare.cwd, "load")}) == 10
    samples = events(compare.cwd, "sample")
    assert "".join(name for name, *_ in samples[:20]) == "AB" + "ABBAABBA" + "BA" + "BAABBAAB"
    assert [others for _, *others in samples[1:10]] == [["stopped"]] * 9
    assert [(line["tag"], line["status"], len(line["rounds"])) for line in outcome.history] == [
        ("live-baseline", "PASS", 5),
        ("live-candidate", "PASS", 5),
    ]
    assert outcome.history[0]["paired_with"] == outcome.history[1]["run_id"]


@pytest.mark.parametrize(
    ("old", "new", "verdict", "code"),
    [
        ("", "", "same", 0),
        ("", "--ms 100 --answer 41", "newly_failing", 1),
        ("", "--no-such-flag", "newly_failing", 1),
        ("--no-such-flag", "", "fixed", 2),
    ],
)
def test_both_sides_are_validated(compare, old, new, verdict, code):
    outcome = compare(*sides(old, new))
    assert (strict_json(outcome.out)["cells"][0]["verdict"], outcome.code) == (verdict, code)
    assert len(outcome.history) == 2


def test_sides_that_do_not_fit_in_memory_together_alternate_whole_rounds(compare):
    (cell,) = strict_json(compare(*sides(new="--ms 150 --needs-all-memory")).out)["cells"]
    assert (cell["verdict"], cell["pairs"], cell["change_percent"]) == ("faster", 5, pytest.approx(100))
    assert "whole rounds" in cell["notes"][-1]


def test_too_little_free_memory_is_noticed_before_loading_the_second_side(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(pairs, "available_memory", lambda: 1000)
    assert compare_command.main(sides()) == 0
    assert "whole rounds" in capsys.readouterr().out
    assert {len(sample) for sample in events(tmp_path, "sample")} == {1}


@pytest.mark.parametrize(
    ("extra", "cause"),
    [
        ("--batch_size 1 2", "--baseline has 1 and --candidate has 2"),
        ("--dry-run", "does not apply inside --candidate"),
    ],
)
def test_sides_that_cannot_pair_are_refused(compare, extra, cause):
    outcome = compare(*sides(extra=extra))
    assert (outcome.code, cause in outcome.err) == (2, True)


def test_each_side_names_the_commit_of_its_own_script(compare):
    commits = []
    for name in ("old", "new", "."):
        Path(name).mkdir(exist_ok=True)
        shutil.copy(SCRIPTS / "scripted.py", name)
        git = ["git", "-C", name, "-c", "user.name=Test", "-c", "user.email=test@example.com"]
        for words in (["init"], ["add", "scripted.py"], ["commit", "-m", name], ["rev-parse", "HEAD"]):
            said = subprocess.run([*git, *words], check=True, capture_output=True, text=True).stdout
        commits.append(said.strip())
    shutil.copy("scripted.py", "untracked.py")
    for candidate, wanted in {"new/scripted.py": commits[1], "untracked.py": None}.items():
        shutil.rmtree(compare.folder, ignore_errors=True)
        words = "--warmup 0 --iterations 2 --script"
        compare("--baseline", f"{words} old/scripted.py", "--candidate", f"{words} {candidate}")
        runs = [strict_json(file.read_text()) for file in compare.folder.glob("run_*.json")]
        assert {run["tag"]: run.get("commit") for run in runs} == {
            "live-baseline": commits[0],
            "live-candidate": wanted,
        }


@posix_only
def test_killed_live_pairs_stay_paired_and_cannot_be_resumed(compare, bench):
    side = join_words(["--script", str(TOY), "--script-args", "--fault hang"])
    process = compare.start("--baseline", f"{side} --tag a", "--candidate", f"{side} --tag b")
    wait_until((compare.cwd / "pids").exists)
    process.kill()
    compare.wait(process)
    first, second = map(read_run, sorted(compare.folder.glob("run_*.json")))
    assert (first.paired_with, second.paired_with) == (second.run_id, first.run_id)
    assert "one side of a live comparison" in bench("--resume", "b").err

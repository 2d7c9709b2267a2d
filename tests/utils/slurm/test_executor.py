"""Running the matrix on a real Slurm, with `tests/one_node_slurm.sh python -m pytest -m slurm`."""

import os
import signal
import subprocess

import pytest

from helpers import BRIEF, TOY, is_gone, wait_until

pytestmark = [
    pytest.mark.slurm,
    # Never the developer's own cluster.
    pytest.mark.skipif(
        not os.environ.get("VERIBENCH_TEST_CLUSTER"), reason="run these through tests/one_node_slurm.sh"
    ),
]
ON_SLURM = ["--executor", "slurm", "--script", TOY, *BRIEF]
HANGS_AT_2 = ["--batch_size", 1, 2, "--script-args", "--fault hang --at 2"]


def queue(fields="%i"):
    return subprocess.check_output(["squeue", "--noheader", f"--format={fields}"], text=True).split()


def hanging(bench, *words):
    process = bench.start(*ON_SLURM, *HANGS_AT_2, *words)
    wait_until((bench.cwd / "pids").exists, 120)
    return process, list(map(int, (bench.cwd / "pids").read_text().split()))


def test_each_partition_gets_a_run_planned_on_its_node(bench):
    # Slurm runs this only on nodes, so the variable can reach a fingerprint from nowhere else.
    (prolog := bench.cwd / "prolog").write_text("#!/bin/sh\necho export OMP_PLACES=$SLURM_JOB_PARTITION")
    prolog.chmod(0o755)
    words = [
        "--model",
        "a",
        "b",
        "--batch_size",
        1,
        2,
        "--slurm",
        "partition=ci,other",
        "constraint=small",
        "time=0:05:00",
    ]
    outcome = bench(*ON_SLURM, *words, env={"SLURM_TASK_PROLOG": prolog})
    assert (outcome.code, len(list(bench.folder.glob("run_*.json")))) == (0, 2), outcome.err
    assert sorted(line["system"]["environment"]["OMP_PLACES"] for line in outcome.history) == ["ci"] * 4 + ["other"] * 4
    scripts = [path.read_text() for path in bench.folder.glob("logs/*/slurm/*_submission.sh")]
    assert ["#SBATCH --exclusive" in script and "--time=5" in script for script in scripts] == [True] * 4


@pytest.mark.parametrize(("retries", "statuses"), [(1, ["PASS", "PASS"]), (0, ["PASS", "FAIL"])])
def test_a_lost_job_is_retried_or_reported(bench, retries, statuses):
    process, _ = hanging(bench, "--slurm", f"retries={retries}")
    (bench.cwd / "mended").touch()
    subprocess.run(["scancel", *queue()], check=True)
    outcome = bench.wait(process)
    assert (outcome.statuses, len(outcome.history)) == (statuses, 2)
    assert "was pre-empted, lost or out of time" in outcome.err
    assert (bench.cwd / "loads").read_text().split().count("1") == 1


@pytest.mark.parametrize("stop", [signal.SIGINT, getattr(signal, "SIGKILL", None)])
def test_an_interrupted_run_leaves_no_job_and_resumes(bench, stop):
    process, pids = hanging(bench)
    process.send_signal(stop)
    outcome = bench.wait(process)
    if stop == signal.SIGINT:
        assert (outcome.code, outcome.statuses) == (130, ["PASS"])
        wait_until(lambda: not queue() and all(map(is_gone, pids)))
    (bench.cwd / "mended").touch()
    resumed = bench("--resume", "last")
    assert (len(resumed.passed()), len(resumed.history), queue()) == (2, 2, [])
    assert (bench.cwd / "loads").read_text().split() == ["1", "2", "2"]


def test_refusals_are_named_and_a_dry_run_leaves_nothing(bench):
    assert "Slurm refused the job" in bench(*ON_SLURM, "--slurm", "partition=nowhere").err
    assert "Did you mean partition" in bench(*ON_SLURM, "--slurm", "partiton=ci").err
    assert "Did you mean resnet18" in bench("--executor", "slurm", "--model", "resnet81").err
    assert "1 cell to measure" in bench(*ON_SLURM, "--dry-run").out
    assert bench(*ON_SLURM, "--prepare-only").out.endswith("1 cell prepared.\n")
    assert list(bench.cwd.iterdir()) == []


def test_only_one_task_measures_whatever_slurm_variables_are_set(bench):
    env = {"SRUN_CPUS_PER_TASK": 1, "SQUEUE_PARTITION": "ci"}
    outcome = bench(*ON_SLURM, "--script-args", "--ms 2000", "--slurm", "cpus=2", "partition=other", env=env)
    assert (outcome.statuses, (bench.cwd / "loads").read_text().split()) == (["PASS"], ["1"])
    assert "pre-empted" not in outcome.err

"""When a device's ceilings are measured, and which of them stay in the cache."""

import contextlib
import types

from veribench.core.scheduler import ceilings
from veribench.core.schema import Cell, Ran, Report, Round, Spec, System
from veribench.core.schema.profile import Work

import pytest


@pytest.fixture
def one_run(tmp_path, monkeypatch):
    """Returns how many measurements a run of two cells makes, if the control workload takes `control_ms`."""
    monkeypatch.setenv("VERIBENCH_CACHE", str(tmp_path))

    def measurements(was_busy=False, control_ms=5, threads=1, machine="m", **ran):
        asked = []
        control = types.SimpleNamespace(before_round=lambda _: None, after_round=lambda: control_ms)
        monkeypatch.setattr(ceilings, "ControlWorkload", lambda: control)

        def ask(step, **arguments):
            asked.append(arguments)
            return {"gflops": {"fp32": 1}, "gb_per_s": 1, "was_busy": was_busy}

        worker = types.SimpleNamespace(ask=ask, was_paused=False)
        store = ceilings.CeilingStore(System(machine=machine), lambda _: contextlib.nullcontext(worker))
        fields = {"use_case": "forward", "ran": Ran(**{"device": "cpu"} | ran), "work": [Work(gflop={})]}
        for _ in range(2):
            store.ceilings_for(
                Cell(id="c", spec=Spec(threads=threads)), [Report(round=Round(control_ms=control_ms), **fields)]
            )
        return len(asked)

    return measurements


def test_they_are_measured_once_for_a_machine_and_a_number_of_threads(one_run):
    assert [one_run(), one_run(), one_run(threads=2), one_run(machine="other"), one_run()] == [1, 0, 1, 1, 0]


def test_those_of_a_busy_machine_do_not_stay(one_run):
    assert [one_run(was_busy=True), one_run(control_ms=8), one_run(control_ms=9), one_run(), one_run()] == [
        1,
        1,
        0,
        1,
        0,
    ]


def test_a_damaged_file_is_replaced(one_run, tmp_path):
    one_run()
    (file,) = (tmp_path / "ceilings").iterdir()
    file.write_text("[1")
    assert [one_run(), one_run()] == [1, 0]


def test_a_device_that_did_only_a_part_or_that_pytorch_cannot_reach_has_none(one_run):
    assert one_run(device="npu") == one_run(device="gpu", device_name="Arc") == 0
    assert one_run(device="cuda:0", device_shares={"cuda:0": 0.6, "cpu": 0.4}) == 0

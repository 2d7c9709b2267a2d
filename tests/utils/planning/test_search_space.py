"""What --tune plans to search, and how it divides the data."""

from veribench.benchmarks.samples.loading import load_samples
from veribench.core.common.errors import UsageError
from veribench.utils.planning import search_space

import pytest

import onnx_graphs
from helpers import card, made_up_system, plan
from labelled_data import save_table

BERT = "--model bert-base --downloads all --tune"


def values(planned, axis):
    return {getattr(cell.spec, axis) for cell in planned.cells}


def texts(count, distinct=None):
    return save_table("texts.csv", [[f"text {number % (distinct or count)}"] for number in range(count)], ["text"])


def test_open_axes_get_what_the_machine_can_run_and_given_ones_stay(monkeypatch):
    monkeypatch.setattr(search_space, "thread_count", lambda _: 8)
    planned = plan("--model resnet18 --downloads all --tune --variant eager")
    assert values(planned, "framework") == {"pytorch", "onnx", "openvino"}
    assert (values(planned, "precision"), values(planned, "threads")) == ({"fp32"}, {1, 2, 4, None})
    assert values(planned, "batch_size") == {1, 2, 4, 8, 16, 32, 64}
    assert "(int8, int8_dynamic)" in planned.tuning.notes[0]
    assert "Give --data" in planned.tuning.notes[0]

    planned = plan("--model resnet18 --downloads all --tune --framework onnx --batch_size 1 3", made_up_system(card()))
    assert (values(planned, "precision"), values(planned, "batch_size")) == ({"fp32", "tf32", "fp16"}, {1, 3})
    baselines = [cell.id for cell in planned.tuning.baselines]
    assert baselines == [f"pytorch/classification/inference/resnet18/eager/fp32/cuda/b{size}" for size in (1, 3)]


def test_a_missing_runtime_and_a_fixed_batch_narrow_the_space():
    onnx_graphs.save("m.onnx", [onnx_graphs.node("Relu", ["x"], ["y"])], [onnx_graphs.tensor("x", [2, 8])])
    planned = plan("--model m.onnx --tune --batch-axis 0", made_up_system(without=["openvino"]))
    assert (values(planned, "framework"), values(planned, "batch_size")) == ({"onnx"}, {2})
    assert "openvino is left out: not installed" in planned.tuning.notes[0]


def test_the_search_calibration_and_the_verdict_share_no_sample():
    planned = plan(f"{BERT} --data {texts(1500, distinct=1400)} --batch_size 1 --variant eager")
    calibration = next(cell.spec.calibration for cell in planned.cells if cell.spec.calibration)
    draws = planned.tuning.timing_data, planned.tuning.final_data[-1]
    search, final = ({row.text for row in load_samples(data).rows} for data in draws)
    assert len(search) > 130
    assert len(final) > 390
    assert not search & final
    assert draws[0].samples + draws[1].samples + calibration.samples <= 1500
    ordinary = plan(f"--model bert-base --downloads all --data texts.csv --max-samples {draws[1].samples}")
    assert ordinary.cells[0].spec.data == draws[1], "so the winner joins the series of an ordinary run"


def test_too_little_data_is_named_with_the_amount_that_is_enough():
    flags = f"{BERT} --batch_size 1 --variant eager --framework onnx --data"
    planned = plan(f"{flags} {texts(576)}")
    assert values(planned, "precision") == {"fp32"}
    assert "at least 577 rows, and the data has 576" in planned.tuning.notes[0]  # 390, a third more, and a tenth
    with pytest.raises(UsageError, match=r"nothing to search.*577 rows"):
        plan(f"{flags} texts.csv --precision int8")
    assert "int8" in values(plan(f"{flags} {texts(577)}"), "precision")
    assert "--max-samples 390 or more" in plan(f"{flags} texts.csv --max-samples 100").tuning.notes[0]


def test_copies_count_once_and_leave_the_search_rows_of_its_own():
    flags = f"{BERT} --batch_size 1 --variant eager --framework onnx --data"
    planned = plan(f"{flags} {texts(2800, distinct=700)}")
    search, final = (
        {row.text for row in load_samples(draws[-1]).rows}
        for draws in (planned.tuning.search_data, planned.tuning.final_data)
    )
    assert ("int8" in values(planned, "precision"), len(final) >= 390, search & final) == (True, True, set())
    assert values(plan(f"{flags} {texts(2800, distinct=300)}"), "precision") == {"fp32"}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--tune", "Give one --model"),
        ("--tune --model resnet18 resnet50", "Give one --model"),
        (f"{BERT} --seq_len 16 64 --variant eager --batch_size 1", "--seq_len takes one value"),
        (f"{BERT} --mode training", "no training"),
        (f"{BERT} --settle", "--settle does not apply"),
        (f"{BERT} --reference resnet18", "--reference does not apply"),
        (f"{BERT} --executor slurm", "on this machine"),
    ],
)
def test_what_is_no_single_job_is_refused(flags, message):
    with pytest.raises(UsageError, match=message):
        plan(flags)

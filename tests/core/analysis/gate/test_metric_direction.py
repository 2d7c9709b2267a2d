"""Whether the gate takes higher or lower to be better for a metric that the user records."""

from pathlib import Path

from veribench.core.analysis.metrics.definitions import direction_from_name
from veribench.core.schema import Figure, Headline, Round, Series

import pytest

from helpers import BRIEF, TOY
from made_up_runs import QUIET, run_that_records
from simulate import result, run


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
def test_a_direction_is_inferred_from_a_name_only_when_it_is_unambiguous(direction, names):
    assert {name: direction_from_name(name) for name in names.split()} == dict.fromkeys(names.split(), direction)


def test_the_direction_of_a_users_metric_is_never_guessed(cli):
    runs = [run(result("c", QUIET, metrics={"f1": value, "score": -value})) for value in (0.9, 0.4)]
    assert "f1:higher or f1:lower" in cli("previous last --metric f1", *runs)[2]
    assert [cli(f"previous last --metric {name}")[0] for name in ("f1:higher", "f1:lower", "score:higher")] == [1, 0, 2]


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
    runs = run_that_records(90, direction=before), run_that_records(40, direction=after)
    found, _, err = cli("previous last --metric throughput top1_percent", *runs)
    assert (found, "top1_percent:higher or top1_percent:lower" in err) == (code, code == 2)


@pytest.mark.parametrize(
    ("before", "after", "verdict"),
    [(1, -50, "slower"), (-1, -1.2, "slower"), (-1, -1.01, "not_comparable"), (-5, 1, "not_comparable")],
)
def test_a_negative_metric_that_is_plainly_worse_fails(cli, before, after, verdict):
    code, out, _ = cli(
        "previous last --metric reward", *(run_that_records(v, "reward", "higher") for v in (before, after))
    )
    assert (code, verdict in out) == (1 if verdict == "slower" else 2, True)


def test_a_metric_that_has_become_nan_fails(bench, compare):
    for value in ("1", 'float("nan")'):
        check = 'v.expect_finite("sum", output)'
        Path("mine.py").write_text(TOY.read_text().replace(check, f"{check}; v.record('accuracy', {value})"))
        bench("--script", "mine.py", *BRIEF).passed()
    outcome = compare("previous", "last", "--metric", "accuracy", "--output-dir", bench.folder)
    assert (outcome.code, "accuracy is no longer a finite number" in outcome.out) == (1, True)


def test_stating_a_direction_changes_nothing_else_about_a_metric(cli):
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

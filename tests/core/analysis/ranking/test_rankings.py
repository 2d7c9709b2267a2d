"""The ranking of made-up results, its conclusion and its findings."""

from pathlib import Path

from veribench.core.analysis.ranking.findings import findings
from veribench.core.analysis.ranking.rankings import rankings
from veribench.core.schema import Profile, Ran, Spec
from veribench.core.schema.cell_id import cell_id
from veribench.core.schema.quality import Quality
from veribench.core.schema.run import Duel
from veribench.utils.reports.conclusion import next_steps, ranking_decision
from veribench.utils.reports.files import flatten_result
from veribench.utils.reports.labels import label_columns

import pytest

import simulate
from simulate import result, run


def cell(ms, batch=1, spread=0.01, metrics=None, framework="pytorch", precision="fp32", variant="eager", **fields):
    spec = Spec(model="m", batch_size=batch, framework=framework, precision=precision, variant=variant)
    figures = {"latency_p50_ms": ms, "throughput": 1000 * batch / ms} | (metrics or {})
    rounds = [ms / (1 + spread), ms, ms * (1 + spread)]
    return result(cell_id(spec), rounds, spec=spec, metrics=figures, **spec.axes(), **fields)


def test_ranks_show_speed_ups_and_ties_and_leave_out_failed_cells():
    (ranking,) = rankings(
        [
            cell(80),
            cell(40, framework="onnx"),
            cell(40.4, variant="compile"),
            cell(70, variant="aot", spread=0.3),
            cell(1, precision="int8", status="FAIL"),
        ]
    )
    assert [(place.rank, place.tied, place.lowest_rank, round(place.speed_up, 2)) for place in ranking.places] == [
        (1, True, None, 2),
        (1, True, None, 1.98),
        (3, False, 4, 1.14),
        (3, False, 4, 1),
    ]
    assert len(ranking.for_latency) == 2


def answer_to(*results):
    (ranking,) = rankings(results)
    decision = ranking_decision(ranking)
    return " ".join(decision.headlines + decision.details)


@pytest.mark.parametrize(
    ("ms", "spread", "rounds", "said"),
    [
        (
            11,
            0.01,
            3,
            "Fastest: pytorch m fp32 (unverified) cpu (unverified) b1, 100 samples/s, at a median of 10.0 ms.",
        ),
        (10.1, 0.01, 3, "10.0 ms; a tie with onnx"),
        (10.1, 0.1, 3, "too close to call"),
        (14.1, 0.25, 3, "too close to call"),
        (10, 0, 1, "too close to call"),
        (14, 0, 1, "too close to call"),
        (20, 0, 1, "b1, 100 samples/s, at a median of 10.0 ms. It is the baseline, and 2.00x as fast as"),
    ],
)
def test_the_conclusion_says_faster_a_tie_or_too_close_to_call(ms, spread, rounds, said):
    cells = [cell(10, spread=spread), cell(ms, spread=spread, framework="onnx")]
    for each in cells:
        del each.rounds[rounds:]
    told = answer_to(*cells)
    assert said in told
    assert [word in told for word in ("tie", "too close")] == [word in said for word in ("tie", "too close")]


@pytest.mark.parametrize(
    ("at_batch_4", "spread", "claim"),
    [(39, 0.01, "flattens at batch 1"), (39, 0.2, None), (28, 0.2, None), (28, 0.01, "still rises")],
)
def test_a_throughput_plateau_or_rise_is_claimed_only_with_evidence(at_batch_4, spread, claim):
    told = answer_to(cell(10, spread=spread), cell(at_batch_4, 4, spread))
    assert [each for each in ("flattens at batch 1", "still rises") if each in told] == ([claim] if claim else [])


@pytest.mark.parametrize(("limit", "best"), [(None, [64]), (25, [4]), (1, [])])
def test_the_best_cells_for_latency_and_throughput_respect_the_latency_limit(limit, best):
    (ranking,) = rankings([cell(10), cell(20, 4), cell(42, 16), cell(160, 64)], limit)
    assert [each.batch_size for each in ranking.for_throughput] == best
    assert [each.batch_size for each in ranking.for_latency] == [1][: len(best)]
    assert ranking.plateau_batch_size == (16 if best else None)


def test_different_weights_are_not_ranked_together():
    assert rankings([cell(10, weights_digest="old"), cell(5, precision="int8", weights_digest="new")]) == []


def test_the_best_cell_is_named_by_what_ran():
    def cell(precision, ms, ran):
        return result(precision, [ms, ms * 1.01], precision=precision, ran=ran, metrics={"throughput": 1000 / ms})

    slow = cell("fp32", 20, Ran(precision="fp32", device="cpu", evidence="observed"))
    fast = cell("int8_dynamic", 10, Ran(precision="fp32", device="cpu", evidence="configured"))
    (ranking,) = rankings([slow, fast])
    lines = ranking_decision(ranking).headlines
    assert lines[0].startswith("Fastest: python fp32 (asked int8_dynamic, configured) cpu b1")
    assert [
        (label_columns(each)["Precision"], flatten_result(each)["precision_evidence"]) for each in (slow, fast)
    ] == [
        ("fp32", "observed"),
        ("fp32 (asked int8_dynamic, configured)", "configured"),
    ]


def test_an_undecided_cell_leads_the_ranking_only_if_nothing_else_is_left():
    def judged(precision, ms, verdict):
        result = simulate.result(precision, [ms] * 3)
        result.quality = Quality(verdict=verdict, limit=1, reference="fp32")
        return result

    cells = [judged("quick", 1, "undecided"), judged("sure", 2, "kept"), judged("slow", 3, "reference")]
    winners = [rankings(left, include_single_cells=True)[0].for_throughput[0].id for left in (cells, cells[:1])]
    assert winners == [cells[1].id, cells[0].id]


def test_a_cell_that_beats_the_leader_also_outranks_those_the_leader_beat():
    cells = [result(name, [ms, 2 * ms]) for name, ms in {"a": 10, "b": 11, "c": 12}.items()]
    won = {"metric": "throughput", "outcome": "faster", "speed_up": 1.1, "interval": (1.05, 1.15)}
    (ranking,) = rankings(cells, duels=[Duel(first="a", second="b", **won), Duel(first="c", second="a", **won)])
    assert [(place.result.id, place.rank, place.lowest_rank) for place in ranking.places] == [
        ("c", 1, None),
        ("a", 2, None),
        ("b", 3, None),
    ]


def test_each_winning_file_names_its_model():
    results = [cell(80), cell(20, framework="onnx", model_file="1.onnx")]
    specs = [each.spec.model_copy(update={"model": "n"}) for each in results]
    other = [
        each.model_copy(update={"id": cell_id(spec), "model": "n", "spec": spec})
        for each, spec in zip(results, specs, strict=True)
    ]
    lines = next_steps(run(*results, *other), rankings(results + other), Path("run.json"))
    assert [line.partition(":")[0] for line in lines[-2:]] == ["Winning file of m", "Winning file of n"]


def offloaded(**operators):
    shares = {"cpu": 0.4, "vitisai": 0.6} if "Resize" in operators else {"cpu": 0.02, "cuda:0": 0.98}
    return Ran(provider="X", device_shares=shares, partitions=7, cpu_operators=operators)


@pytest.mark.parametrize(
    ("results", "kind", "evidence"),
    [
        (
            [cell(9, ran=offloaded(Resize=6, Shape=9))],
            "partial offload",
            "40% of the nodes stayed on the CPU (6 Resize), in 7",
        ),
        ([cell(1, profile=Profile(copy_in_ms=2, compute_ms=1, copy_out_ms=1))], "transfer-bound", "takes 3 ms"),
        ([cell(10), cell(20, 16)], "small batch", "batch 16 gives 8.0 times"),
        ([cell(10, metrics={"first_call_ms": 10, "compile_s": 30})], "slow first call", "30.0 s with compiling"),
        ([cell(9, precision="int8", ran=Ran(precision_shares={"int8": 0.1}))], "little int8", "only 10%"),
        ([cell(9, precision="int8", metrics={"conversion_time_percent": 45})], "int8 conversions", "45% of the time"),
        ([cell(9, warnings=["emulated precision: no native fp16"])], "emulated precision", "no native fp16"),
        ([cell(10), cell(10, variant="pruned")], "pruning changed no shapes", "1.00 times"),
        ([cell(9, warnings=["throttling: by heat"])], "throttling", "by heat"),
        ([cell(9, metrics={"cv_percent": 25})], "noisy", "CV 25%"),
    ],
)
def test_each_finding_has_its_evidence(results, kind, evidence):
    (finding,) = findings(results)
    assert (finding.kind, evidence in finding.evidence, bool(finding.next_step)) == (kind, True, True)


def test_a_healthy_run_has_no_findings():
    assert findings([cell(10, ran=offloaded(Shape=3)), cell(38, 4), cell(10, variant="pruned", status="FAIL")]) == []

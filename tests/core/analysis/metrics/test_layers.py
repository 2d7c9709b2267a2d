"""Comparing two profiles layer by layer, and what the gate says of them."""

import json
import random

from veribench.core.analysis.metrics.layer_blame import layers_to_blame
from veribench.core.analysis.metrics.layers import compare_layers
from veribench.core.schema.profile import UNATTRIBUTED, Layer, Operator, Profile
from veribench.core.worker.profiling import GraphCall, profile_of_nodes

import pytest

from simulate import result, run

EVEN = {f"block{number}": 1.0 for number in range(20)}


def profiled(times, drift=1, operators=(), **fields):
    """`drift` is how much slower the machine was while it profiled."""
    layers = [Layer(name=name, ms=ms * drift) for name, ms in times.items()]
    operators = [Operator(name=name, ms=ms, share=0, calls=1) for name, ms in dict(operators).items()]
    call_ms = sum(times.values()) or sum(operator.ms for operator in operators)
    medians = [call_ms * factor for factor in (1 / 1.001, 1, 1.001)]
    return result("c", medians, profile=Profile(layers=layers or None, operators=operators), **fields)


def as_rows(changes):
    return [(change.name, change.baseline_ms, change.candidate_ms) for change in changes]


def test_one_slow_call_does_not_rank_a_layer_and_the_rows_add_up():
    calls = [GraphCall([("a", "Conv", 4), ("b", "Gemm", ms)], 4 + ms + 1) for ms in (0.14, 8.3, 0.14)]
    profile = profile_of_nodes(calls, 5.14, lambda nodes: {"a": ["conv", "relu"], "b": ["fc"]})
    assert [(layer.name, layer.ms, layer.fused) for layer in profile.layers] == [
        ("conv", 4, ["relu"]),
        ("fc", 0.14, None),
        (UNATTRIBUTED, 1, None),
    ]
    quicker = profile_of_nodes(calls, 2.07, lambda nodes: {"a": ["conv"], "b": ["fc"]})
    assert [(each.name, each.ms) for each in quicker.operators] == [
        ("Conv", pytest.approx(2)),
        ("Gemm", pytest.approx(0.07)),
    ]


def test_in_seeded_noise_the_costlier_layer_is_blamed_and_a_slowdown_of_all_blames_none():
    rng = random.Random(0)

    def noisy(times):
        return profiled({name: ms * rng.lognormvariate(0, 0.04) for name, ms in times.items()}, rng.uniform(0.7, 1.5))

    for trial in range(100):
        uneven = {name: rng.uniform(0.5, 3) for name in EVEN}
        name = f"block{trial % 20}"
        changes = compare_layers(noisy(uneven), noisy(uneven | {name: uneven[name] + 2}))
        assert [changes[0].name] == [change.name for change in layers_to_blame(changes)] == [name]
        assert not layers_to_blame(
            compare_layers(noisy(uneven), noisy({name: 1.5 * ms for name, ms in uneven.items()}))
        )


def blamed(before, after):
    return {change.name for change in layers_to_blame(compare_layers(profiled(before), profiled(after)))}


@pytest.mark.parametrize("count", [2, 8, 12, 16])
def test_any_number_of_costlier_layers_is_blamed_while_others_stay_the_same(count):
    costlier = dict.fromkeys(list(EVEN)[:count], 2)
    assert blamed(EVEN, EVEN | costlier) == blamed(EVEN | costlier, EVEN) == set(costlier)


def test_a_moderate_change_is_blamed_where_the_other_layers_are_steady():
    assert blamed(EVEN | {"large": 80}, EVEN | {"large": 100}) == {"large"}
    assert blamed(EVEN | {UNATTRIBUTED: 20}, EVEN | {UNATTRIBUTED: 25}) == {UNATTRIBUTED}
    for count in (10, 12):
        costlier = dict.fromkeys(list(EVEN)[:count], 1.25)
        assert blamed(EVEN, EVEN | costlier) == set(costlier)


@pytest.mark.parametrize(("count", "noise"), [(20, 0.04), (20, 0.15), (60, 0.2)])
def test_a_noisy_slowdown_of_all_the_layers_seldom_blames_one(count, noise):
    rng, before = random.Random(0), {f"block{number}": 1 for number in range(count)}
    trials = [blamed(before, {name: 1.35 * rng.lognormvariate(0, noise) for name in before}) for _ in range(200)]
    assert sum(map(bool, trials)) <= 10


def test_layers_that_an_insertion_or_a_removal_renumbers_are_not_blamed():
    short, long = (
        {f"net.{n}.fc": ms for n, ms in enumerate(times)} for times in ([2, 0.1, 3, 0.2, 1], [2, 0.6, 0.1, 3, 0.2, 1])
    )
    assert blamed(short, long) == blamed(long, short) == {"net.1.fc"}
    assert blamed(short, short | {"net.5.fc": 1}) == {"net.5.fc"}


def test_time_outside_the_layers_is_blamed_only_for_most_of_a_change():
    assert blamed(EVEN, EVEN | {UNATTRIBUTED: 4}) == {UNATTRIBUTED}
    assert blamed(EVEN, EVEN | {"block3": 4, UNATTRIBUTED: 1}) == {"block3"}


def test_a_layer_that_was_only_renamed_or_stayed_the_same_is_not_blamed():
    renamed = {name.replace("block0", "stem"): ms for name, ms in EVEN.items()}
    assert blamed(EVEN, renamed | {"block3": 4}) == {"block3"}
    assert blamed(EVEN, dict.fromkeys(EVEN, 0.7) | {"block3": 12, "block4": 1.05}) == {"block3"}


def test_the_machine_is_not_suspected_when_the_model_changed(cli):
    def two_cells(ms, gflop):
        return [result(name, [ms, 1.001 * ms, 1.002 * ms], metrics={"gflop_per_sample": gflop}) for name in "ab"]

    files, old = "benchmark_results/run_0.json benchmark_results/run_1.json", run(*two_cells(10, 1), run_id="a")
    texts = [cli(files, old, run(*two_cells(20, gflop), run_id="b"))[1] for gflop in (1, 2)]
    assert ["moved together" in text for text in texts] == [True, False]


def test_a_new_layer_is_named_and_one_that_another_runtime_fused_is_not():
    before, after = {"conv": 4, "fc": 1}, {"conv": 4, "norm": 2, "fc": 1}
    assert as_rows(compare_layers(profiled(before), profiled(after)))[0] == ("norm", 0, 2)
    assert as_rows(compare_layers(profiled(before, framework="onnx"), profiled(after))) == [
        ("conv", 4, 6),
        ("fc", 1, 1),
    ]


def test_without_layers_two_runtimes_are_compared_by_kind_of_operator():
    torch = profiled({}, operators={"aten::mkldnn_convolution": 5, "aten::addmm": 1, "aten::relu": 1})
    onnx = profiled({}, operators={"Conv": 2, "Gemm": 0.5, "DequantizeLinear": 1}, framework="onnx")
    wanted = [("convolutions", 5, 2), ("matrix products", 1, 0.5), ("other operators", 1, 1)]
    assert as_rows(compare_layers(torch, onnx)) == wanted


def test_stored_runs_with_profiles_are_compared_by_layer(cli):
    old = run(profiled(EVEN, metrics={"gflop_per_sample": 2, "parameters": 1000}), run_id="a")
    new = run(profiled(EVEN | {"block7": 11}, 2, metrics={"gflop_per_sample": 3, "parameters": 1000}), run_id="b")
    files = "benchmark_results/run_0.json benchmark_results/run_1.json"
    (cell,) = json.loads(cli(f"{files} --format json", old, new)[1])["cells"]
    assert cell["layers"][0] == {"name": "block7", "baseline_ms": 1, "candidate_ms": 11}
    text = cli(f"{files} --format markdown")[1]
    assert "most clearly in block7 (1.00 to 11.0 ms)" in text
    assert ("the GFLOP per sample went from 2 to 3 (+50.0%)" in text, "parameters" in text) == (True, False)
    cli("benchmark_results/run_0.json --save-baseline speed.json")
    assert "block7" in cli("speed.json benchmark_results/run_1.json")[1]
    text = cli(f"{files} --format markdown", old, run(profiled(dict.fromkeys(EVEN, 2)), run_id="b"))[1]
    assert ("the layers slowed down about alike" in text, "block" in text) == (True, False)
    assert json.loads(cli(f"{files} --format json", old, old)[1])["cells"][0]["layers"] is None

"""The ranking and the findings, on made-up results."""

import json

from veribench.benchmarks.onnx import vitis, work
from veribench.benchmarks.onnx.session import provider_chain
from veribench.core.analysis.findings import findings
from veribench.core.analysis.ranking import rankings
from veribench.core.cell_id import cell_id
from veribench.core.schema import Profile, Ran, Spec

import pytest

from helpers import plan
from simulate import result


def cell(ms, batch=1, spread=0.01, metrics=None, framework="pytorch", precision="fp32", variant="eager", **fields):
    spec = Spec(model="m", batch_size=batch, framework=framework, precision=precision, variant=variant)
    figures = {"latency_p50_ms": ms, "throughput": 1000 * batch / ms} | (metrics or {})
    rounds = [ms / (1 + spread), ms, ms * (1 + spread)]
    return result(cell_id(spec), rounds, spec=spec, metrics=figures, **spec.axes(), **fields)


def test_speed_ups_ties_and_no_place_for_a_wrong_answer():
    (ranking,) = rankings(
        [
            cell(80),
            cell(40, framework="onnx"),
            cell(40.4, variant="compile"),
            cell(70, variant="aot", spread=0.3),
            cell(1, precision="int8", status="FAIL"),
        ]
    )
    assert [(place.rank, place.tied, round(place.speed_up, 2)) for place in ranking.places] == [
        (1, True, 2),
        (1, True, 1.98),
        (3, True, 1.14),
        (3, True, 1),
    ]
    assert len(ranking.for_latency) == 2


@pytest.mark.parametrize(("limit", "best"), [(None, [64]), (25, [4]), (1, [])])
def test_best_for_latency_and_throughput(limit, best):
    (ranking,) = rankings([cell(10), cell(20, 4), cell(42, 16), cell(160, 64)], limit)
    assert [each.batch_size for each in ranking.for_throughput] == best
    assert [each.batch_size for each in ranking.for_latency] == [1][: len(best)]
    assert ranking.flattens_at == (16 if best else None)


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


def test_partitions_and_what_is_left_on_the_cpu():
    order = [("Npu_1_0", "Npu"), ("MemcpyToHost", "Npu"), ("Resize", "CPU"), ("Resize", "CPU"), ("Npu_1_1", "Npu")]
    nodes = [
        {"operator": op, "provider": f"{name}ExecutionProvider", "ms": 1, "type": "int8", "work": 0, "spots": 1}
        for op, name in order
    ]
    found = work.summary(nodes, Spec(provider="NpuExecutionProvider"))
    assert (found["partitions"], found["cpu_operators"], found["opaque"]) == (2, {"Resize": 2}, True)


def test_provider_options_go_on_top_of_ours():
    (planned,) = plan(
        "--model resnet18 --framework onnx --batch_size 1 --provider cuda:cudnn_conv_algo_search=HEURISTIC"
    ).cells
    assert provider_chain(planned.spec, "unused") == [
        ("CUDAExecutionProvider", {"device_id": "0", "use_tf32": "0", "cudnn_conv_algo_search": "HEURISTIC"})
    ]


def test_both_of_vitis_names_for_the_cpu_count_as_the_cpu(tmp_path):
    rows = [
        {"name": name, "nodeNum": count} for name, count in {"all": 10, "CPU": 1, "VITIS_EP_CPU": 3, "NPU": 6}.items()
    ]
    (tmp_path / vitis.REPORT).write_text(json.dumps({"deviceStat": rows}))
    assert vitis.nodes_by_device({"cache_dir": str(tmp_path), "cache_key": ""}) == {"vitisai": 6, "cpu": 4}


def test_other_weights_are_not_ranked_together():
    assert rankings([cell(10, weights_digest="old"), cell(5, precision="int8", weights_digest="new")]) == []

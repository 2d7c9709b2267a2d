"""--tune on real runtimes. No test asserts which candidate is the fastest, since that depends on the machine."""

import json
import shlex
from pathlib import Path

from veribench import api

import numpy as np
import onnxruntime
import pytest

import onnx_graphs
from helpers import BRIEF, posix_only, wait_until
from onnx_graphs import node, tensor

pytestmark = pytest.mark.model
# OpenVINO 2026.5 fuses narrower layers into one kernel, which is wrong if only some of them are in int8.
WIDTH, LAYERS, RUINED = 288, 8, 5


@pytest.fixture
def ruined_model():
    """Save a stack of layers and its data. Two huge inputs of one layer cancel in fp32, and swamp the rest in int8."""
    rng, nodes, weights, name = np.random.default_rng(0), [], {}, "x"
    for layer in range(LAYERS):
        matrix, bias = np.eye(WIDTH) + rng.normal(0, 0.01, (WIDTH, WIDTH)), np.zeros(WIDTH)
        if layer == RUINED - 1:
            matrix[:, :2], bias[:2] = 0, 3000
        if layer == RUINED:
            matrix[1] = -matrix[0]
        if layer == LAYERS - 1:  # Every output then has about the same scale.
            matrix, bias = np.linalg.qr(rng.normal(size=(WIDTH, WIDTH)))[0], bias + 10
        weights |= {f"w{layer}": matrix.astype("f"), f"b{layer}": bias.astype("f")}
        output = "y" if layer == LAYERS - 1 else f"h{layer}"
        nodes.append(node("Gemm", [name, f"w{layer}", f"b{layer}"], [f"g{layer}"], name=f"layer{layer}"))
        nodes.append(node("Relu", [f"g{layer}"], [name := output], name=f"relu{layer}"))
    onnx_graphs.save("m.onnx", nodes, [tensor("x", ["batch", WIDTH])], **weights)
    np.savez("data.npz", x=rng.uniform(0, 4, (1500, WIDTH)).astype("f"))
    return ["--model", "m.onnx", "--data", "data.npz", "--batch_size", "1"]


def winner_of(run):
    return next(result for result in run["results"] if result["id"] == run["tuning"]["finalists"][0])


@pytest.mark.parametrize("framework", ["onnx", "openvino"])
def test_int8_that_one_layer_ruins_is_repaired_and_can_be_measured_again(bench, ruined_model, framework):
    int8 = ["--framework", framework, "--precision", "int8", *BRIEF]
    lost = bench(*ruined_model, *int8, "--max-samples", 200, "--max-quality-loss", 4)
    assert lost.result["fault"] == "quality lost"
    advice = shlex.split(
        next(line for line in lost.out.splitlines() if line.endswith("--tune")).split("benchmark.py")[1]
    )

    tuned = bench(*advice, 900, *int8, "--export", "ship")
    assert tuned.code == 0, tuned.out + tuned.err
    winner, tuning = winner_of(tuned.run), tuned.run["tuning"]
    assert winner["quality"]["verdict"] == "kept"
    assert winner["spec"]["data"]["digest"] not in [data["digest"] for data in tuning["search_data"]]
    assert 1 <= len(winner["recipe"]["exclude_operators"]) <= 3
    share = winner["ran"]["precision_shares"]["int8"]
    assert 0.7 < share < 1
    assert f"int8 ({share:.0%} of multiply-adds)" in tuned.out
    assert [line["id"] for line in tuned.history[1:]] == [tuning["baseline"], winner["id"]], "trials join no series"

    rows = np.load("data.npz")["x"]
    expected = onnxruntime.InferenceSession("m.onnx").run(None, {"x": rows})[0]
    if framework == "onnx":
        actual = onnxruntime.InferenceSession(next(Path("ship").glob("*.onnx"))).run(None, {"x": rows})[0]
    else:
        import openvino

        actual = openvino.compile_model(next(Path("ship").glob("*.xml")), "CPU", {"INFERENCE_PRECISION_HINT": "f32"})(
            rows
        )[0]
    assert np.square(actual - expected).mean() / 2 < 0.04 * expected.var(axis=0).mean()

    assert "--batch_size" in advice
    again = bench("--config", tuned.folder / tuning["config_file"]).result
    assert [again[key] for key in ("id", "workload", "recipe", "quality")] == [
        winner[key] for key in ("id", "workload", "recipe", "quality")
    ]


@posix_only
def test_a_killed_search_resumes_without_repeating_a_trial(bench, ruined_model):
    process = bench.start("--model", "m.onnx", "--tune", 900, "--batch_size", 1, 2, 4, "--budget", "latency_p50_ms=900")

    def trials():
        files = list(bench.folder.glob("run_*.json"))
        return json.loads(files[0].read_bytes())["tuning"]["trials"] if files else {}

    wait_until(lambda: len(trials()) >= 2, 300)
    process.kill()
    process.communicate()
    before = trials()
    assert not (bench.folder / "history.jsonl").read_text()

    resumed = bench("--resume", "last")
    assert resumed.code == 0, resumed.out + resumed.err
    assert [trials()[name]["speed"] for name in before] == [trial["speed"] for trial in before.values()]
    assert {result["precision"] for result in resumed.results} == {"fp32"}
    assert all(len(result["rounds"]) == 3 for result in resumed.results)
    assert "best so far" in resumed.err
    assert "Give --data" in resumed.out
    assert "no unfinished search" in bench("--resume", "last", "--tune", 60).err
    assert bench("--delete-run", "last", "--yes").code == 0
    assert not list(bench.folder.rglob("tuned.yaml"))


def test_a_search_without_time_or_without_a_candidate_has_no_winner(bench, ruined_model):
    short = bench("--model", "m.onnx", "--tune", 0.001, "--export", "ship", *BRIEF)
    assert (short.code, short.results, Path("ship").exists()) == (1, [], False)
    assert "No winner is confirmed yet" in short.out
    finished = bench("--resume", "last")
    assert (finished.code, finished.result["framework"], Path("ship/README.md").exists()) == (0, "onnx", True)
    assert "There was no time for openvino fp32" in finished.out

    with pytest.warns(UserWarning, match="Give --data"):
        run = api.run(model="m.onnx", tune=900, framework="onnx", batch_size=1, budget={"latency_p50_ms": 1e-6})
    assert (run.results, run.pending, run.tuning.dropped[0].kind) == ([], [], "budget")


def test_a_limit_on_quality_is_applied_to_the_held_out_samples_and_not_to_the_first_few(bench):
    onnx_graphs.save("m.onnx", [node("MatMul", ["x", "w"], ["y"])], [tensor("x", ["batch", 4])], w=np.eye(4, dtype="f"))
    labels = np.random.default_rng(0).integers(0, 4, 1000)
    rows = np.eye(4)[labels] + np.random.default_rng(1).normal(0, 0.4, (1000, 4))
    np.savez("data.npz", x=rows.astype("f"), label=labels)
    words = ["--model", "m.onnx", "--data", "data.npz", "--framework", "onnx", "--device", "cpu", "--batch_size", 1]
    words += ["--precision", "int8", "--max-quality-loss", 5, "--max-samples", 700, "--tune", 900, *BRIEF]
    accuracy = winner_of(bench(*words).run)["metrics"]["accuracy_percent"]
    assert accuracy == pytest.approx(100 * (rows.argmax(axis=1) == labels).mean(), abs=3)
    assert bench(*words, "--budget", f"accuracy_percent={accuracy - 0.01}").code == 0
    missed = bench(*words, "--budget", f"accuracy_percent={accuracy + 0.01}")
    assert (missed.code, [each["kind"] for each in missed.run["tuning"]["dropped"]]) == (1, ["budget"])

"""The winner, written out and run as somebody else would."""

import json
import shutil
from pathlib import Path

from veribench import api
from veribench.core.analysis.ranking.rankings import rankings
from veribench.core.common.errors import UsageError
from veribench.core.schema.quality import Quality
from veribench.utils.reports.model_card import command_of

import numpy as np
import onnx
import onnxruntime
import pytest

import onnx_graphs
import simulate
from export_helpers import assert_portable, card_of, run_the_card, shapes_of
from helpers import BRIEF
from onnx_graphs import node, noise, tensor

MODELS = """
import torch

class Tagger(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Linear(16, 64), torch.nn.ReLU(), torch.nn.Linear(64, 4))

    def forward(self, steps):
        return {"tags": self.layers(steps)}

class Rigid(Tagger):
    def forward(self, steps):
        return self.layers(steps.view(10, 16))
"""


@pytest.mark.model
def test_a_fixed_file_with_a_sidecar_becomes_one_open_file_also_later(bench, private_cache):
    nodes = [node("MatMul", ["x", "w"], ["y"], doc_string=f"{Path.cwd()}/train.py:12")]
    options = {"save_as_external_data": True, "location": "w.data"}
    onnx_graphs.save("m.onnx", nodes, [tensor("x", [1, 32])], [tensor("y", [1, 32])], options, w=noise(32, 32))
    np.savez("val.npz", x=4 * noise(600, 32))
    bench("--model", "m.onnx", "--precision", "int8", "--data", "val.npz", *BRIEF).passed()
    outcome = bench("--report", "last", "--export", "ship")
    assert (outcome.code, "Exported onnx m.onnx int8" in outcome.out) == (0, True), outcome.err
    assert sorted(file.name for file in Path("ship").iterdir()) == ["README.md", "checksums.json", "model.onnx"]
    assert_portable("ship", private_cache)
    rows = noise(5, 32)
    got = onnxruntime.InferenceSession(Path("ship/model.onnx").read_bytes()).run(None, {"x": rows})[0]
    assert np.abs(got - rows @ noise(32, 32)).max() < 0.15
    assert "At 3x32 its relative error" in card_of("ship")
    assert "calibrated by minmax on 60 samples of val.npz" in card_of("ship")
    assert run_the_card(shutil.move("ship", "elsewhere")) == "[(1, 32)]"


@pytest.mark.model
def test_a_batch_that_only_looks_open_stays_fixed_and_the_card_says_so(bench):
    nodes = [node("MatMul", ["x", "w"], ["h"]), node("Softmax", ["h"], ["y"], axis=0)]
    onnx_graphs.save("m.onnx", nodes, [tensor("x", [2, 32])], [tensor("y", [2, 32])], w=noise(32, 32))
    bench("--model", "m.onnx", "--export", "ship", *BRIEF).passed()
    assert shapes_of(onnx.load("ship/model.onnx").graph.input) == {"x": [2, 32]}
    assert "The batch axis could not be made dynamic" in card_of("ship")
    assert "times the speed of the benchmarked model" in card_of("ship")


@pytest.mark.model
def test_a_torch_model_is_exported_again_with_open_axes_where_it_allows(bench, private_cache):
    Path("mine.py").write_text(MODELS)
    words = ["--model", "mine.py:Tagger", "mine.py:Rigid", "--shape", "B,10,16", "--framework", "onnx"]
    bench(*words, "--batch-axis", 0, "--export", "ship", *BRIEF).passed()
    graph = onnx.load("ship/mine-Tagger/model.onnx").graph
    assert shapes_of([*graph.input, *graph.output]) == {
        "input": ["batch", "sequence", 16],
        "tags": ["batch", "sequence", 4],
    }
    assert "At 3x6x16 its" in card_of("ship/mine-Tagger")
    assert_portable("ship/mine-Tagger", private_cache)
    assert "The batch axis could not be made dynamic" in card_of("ship/mine-Rigid")


@pytest.mark.model
@pytest.mark.parametrize(
    ("words", "files"),
    [
        ("--framework pytorch --precision int8_dynamic", []),
        ("--framework pytorch --precision int8", ["model.pt"]),
        ("--framework openvino --precision int8", ["model.bin", "model.xml"]),
    ],
)
def test_other_winners_come_with_lines_that_run(bench, private_cache, words, files):
    Path("mine.py").write_text(MODELS)
    np.savez("val.npz", steps=noise(500, 10, 16))
    bench("--model", "mine.py:Tagger", "--data", "val.npz", *words.split(), "--export", "ship", *BRIEF).passed()
    assert sorted(file.name for file in Path("ship").glob("model.*")) == files
    assert_portable("ship", private_cache)
    shutil.copy("mine.py", "ship")
    assert run_the_card("ship") == "[(1, 10, 4)]"


def test_an_undecided_cell_leads_the_ranking_only_if_nothing_else_is_left():
    def judged(precision, ms, verdict):
        result = simulate.result(precision, [ms] * 3)
        result.quality = Quality(verdict=verdict, limit=1, reference="fp32")
        return result

    cells = [judged("quick", 1, "undecided"), judged("sure", 2, "kept"), judged("slow", 3, "reference")]
    winners = [rankings(left, include_single_cells=True)[0].for_throughput[0].id for left in (cells, cells[:1])]
    assert winners == [cells[1].id, cells[0].id]


@pytest.mark.model
def test_a_model_that_has_changed_since_is_not_exported():
    run = api.run(model=onnx_graphs.product("m.onnx"), rounds=1, iterations=2)
    onnx_graphs.save("m.onnx", [node("MatMul", ["x", "w"], ["y"])], [tensor("x", ["batch", 32])], w=noise(32, 32) * 2)
    with pytest.raises(UsageError, match="weights have changed since they were measured"):
        api.export(run, "ship")
    assert not Path("ship").exists()


@pytest.mark.model
def test_rows_that_would_be_mixed_keep_their_batch_and_stray_labels_stay_behind(bench):
    nodes = [node("ReduceMean", ["x"], ["mean"]), node("Sub", ["x", "mean"], ["h"]), node("MatMul", ["h", "w"], ["y"])]
    onnx_graphs.save("m.onnx", nodes, [tensor("x", [1, 32])], [tensor("y", [1, 32])], w=noise(32, 32))
    Path("labels.txt").write_text("cat\ndog\n")
    bench("--model", "m.onnx", "--export", "ship", *BRIEF).passed()
    assert shapes_of(onnx.load("ship/model.onnx").graph.input) == {"x": [1, 32]}
    assert not Path("ship/labels.txt").exists()


@pytest.mark.model
def test_a_checkpoint_is_scored_and_shipped_with_the_preprocessing_beside_it(bench):
    import timm
    import torch
    from PIL import Image

    torch.save(timm.create_model("resnet10t", num_classes=2).state_dict(), "weights.pt")
    for number in range(4):
        (folder := Path("val", "ab"[number % 2])).mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (32, 32), (60 * number, 0, 0)).save(folder / f"{number}.png")
    words = ["--model", "weights.pt", "--architecture", "resnet10t", "--data", "val", "--framework", "pytorch", *BRIEF]
    refused = bench(*words, "--batch_size", 1).result
    assert (refused["status"], 'it should hold {"image_processor_type"' in refused["reason"]) == ("SKIP", True)
    Path("labels.txt").write_text("a\nb\n")
    settings = {"image_processor_type": "ViTImageProcessor", "do_resize": True, "size": {"height": 32, "width": 32}}
    Path("preprocessor_config.json").write_text(json.dumps(settings))
    bench(*words, "--batch_size", 1, "--export", "ship").passed()
    assert "1x3x32x32" in card_of("ship")
    assert json.loads(Path("ship/preprocessor_config.json").read_text()) == settings


def test_the_cards_command_names_a_hub_file_and_the_reference():
    result = simulate.result("fp32", [1] * 3)
    source = "/home/me/hub/models--Xenova--all-MiniLM-L6-v2/snapshots/0a1b/onnx/model_quantized.onnx"
    result.spec = result.spec.model_copy(update={"source": source, "reference": "/home/me/model.onnx"})
    assert "--model Xenova/all-MiniLM-L6-v2/onnx/model_quantized.onnx " in command_of(result)
    assert command_of(result).endswith("--reference model.onnx")

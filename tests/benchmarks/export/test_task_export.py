"""The files that --export writes, and running them as the person who receives them would."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

import onnx_graphs
from export_helpers import assert_portable, card_of, run_the_card, shapes_of
from helpers import BRIEF
from onnx_graphs import node, noise, tensor


@pytest.mark.model
def test_a_stored_run_exports_a_fixed_graph_with_external_data_as_one_dynamic_file(bench, private_cache):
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
def test_a_graph_that_works_along_its_batch_axis_stays_fixed_and_the_card_says_so(bench):
    nodes = [node("MatMul", ["x", "w"], ["h"]), node("Softmax", ["h"], ["y"], axis=0)]
    onnx_graphs.save("m.onnx", nodes, [tensor("x", [2, 32])], [tensor("y", [2, 32])], w=noise(32, 32))
    bench("--model", "m.onnx", "--export", "ship", *BRIEF).passed()
    assert shapes_of(onnx.load("ship/model.onnx").graph.input) == {"x": [2, 32]}
    assert "The batch axis could not be made dynamic" in card_of("ship")
    assert "times the speed of the benchmarked model" in card_of("ship")


@pytest.mark.model
def test_a_graph_that_mixes_rows_keeps_its_batch_size_and_unrelated_labels_are_not_exported(bench):
    nodes = [node("ReduceMean", ["x"], ["mean"]), node("Sub", ["x", "mean"], ["h"]), node("MatMul", ["h", "w"], ["y"])]
    onnx_graphs.save("m.onnx", nodes, [tensor("x", [1, 32])], [tensor("y", [1, 32])], w=noise(32, 32))
    Path("labels.txt").write_text("cat\ndog\n")
    bench("--model", "m.onnx", "--export", "ship", *BRIEF).passed()
    assert shapes_of(onnx.load("ship/model.onnx").graph.input) == {"x": [1, 32]}
    assert not Path("ship/labels.txt").exists()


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
def test_a_torch_model_is_exported_with_dynamic_axes_where_it_allows(bench, private_cache):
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
def test_pytorch_and_openvino_exports_come_with_code_that_runs(bench, private_cache, words, files):
    Path("mine.py").write_text(MODELS)
    np.savez("val.npz", steps=noise(500, 10, 16))
    bench("--model", "mine.py:Tagger", "--data", "val.npz", *words.split(), "--export", "ship", *BRIEF).passed()
    assert sorted(file.name for file in Path("ship").glob("model.*")) == files
    assert_portable("ship", private_cache)
    shutil.copy("mine.py", "ship")
    assert run_the_card("ship") == "[(1, 10, 4)]"


@pytest.mark.model
def test_a_checkpoint_is_scored_and_exported_with_the_preprocessing_beside_it(bench):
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

"""Feeding a user's arrays to a model's inputs, and refusing those that do not fit."""

from pathlib import Path

from veribench.core.common.errors import Skip, UsageError
from veribench.core.schema import Input
from veribench.utils.inputs.arrays import make_array
from veribench.utils.inputs.shapes import concrete_inputs

import numpy as np
import pytest

import onnx_graphs
from helpers import BRIEF, plan
from onnx_graphs import node, noise, tensor


def test_real_data_gives_the_shape_and_fills_the_batch(tmp_path):
    np.savez(file := tmp_path / "data.npz", ids=np.arange(6).reshape(3, 2), other=np.zeros(1))
    (resolved,), _ = concrete_inputs([], [Input(name="ids", file=str(file))], 4, has_graph=False)
    assert make_array(resolved, 0).tolist() == [[0, 1], [2, 3], [4, 5], [0, 1]]
    with pytest.raises(UsageError, match="holds ids, other"):
        concrete_inputs([], [Input(name="x", file=str(file))], 4, has_graph=False)
    with pytest.raises(Skip, match="write B for the batch"):
        concrete_inputs([], [Input(shape="1,3")], 4, has_graph=False)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("--max-samples 5", "only with --data"),
        ("--data a.npz --parity-bound 0.1", "--max-quality-loss takes its place"),
        ("--data a.npz --calibration a.npz", "--calibration applies to no cell"),
        ("--data gone.npz", "no such file or folder of data"),
        ("--data two.npz", "holds z, and the model's inputs are x"),
        ("--data wide.npz", "has the shape batch,32, not 1,33"),
        ("--reference m.onnx", "--model the others"),
    ],
)
def test_data_options_that_cannot_work_are_refused(words, cause):
    np.savez("a.npz", x=onnx_graphs.noise(9, 32))
    np.savez("two.npz", x=onnx_graphs.noise(9, 32), z=onnx_graphs.noise(9, 2))
    np.savez("wide.npz", x=onnx_graphs.noise(9, 33))
    with pytest.raises(UsageError, match=cause):
        plan(f"--model {onnx_graphs.product('m.onnx')} {words}")


def test_labels_under_another_name_are_not_fed_to_the_model():
    np.savez("val.npz", x=noise(9, 32), y=np.arange(9))
    Path("mine.py").write_text("def make(): ...")
    with pytest.raises(UsageError, match="name them `label`"):
        plan("--model mine.py:make --data val.npz")


@pytest.mark.model
def test_data_of_another_dtype_is_not_silently_cast(bench):
    np.savez("halves.npz", x=np.arange(80).reshape(20, 4) + 0.5)
    onnx_graphs.save("whole.onnx", [node("Cast", ["x"], ["y"], to=1)], [tensor("x", ["batch", 4], onnx_graphs.INT64)])
    assert "int64" in bench("--model", "whole.onnx", "--data", "halves.npz", *BRIEF).result["reason"]


@pytest.mark.parametrize("flag", ["--data", "--calibration"])
def test_integer_pixels_for_a_float_input_are_refused(flag):
    np.savez("bytes.npz", x=np.arange(640).reshape(20, 32).astype(np.uint8))
    with pytest.raises(UsageError, match=r"holds uint8 for input x.*pixels / 255"):
        plan(["--model", onnx_graphs.product("m.onnx"), flag, "bytes.npz", "--precision", "int8"])


def test_flattened_pixels_of_an_unknown_scale_are_refused():
    np.savez("val.npz", x=np.ones((9, 784), np.int64))
    with pytest.raises(UsageError, match="holds int64 for input x"):
        plan(["--model", onnx_graphs.relu("m.onnx", tensor("x", ["batch", 784])), "--data", "val.npz"])

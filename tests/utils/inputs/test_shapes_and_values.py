"""The shapes, batch axis and values of the inputs that a user's model is timed on."""

import csv
import re
import shlex

from veribench.core.common.errors import UsageError
from veribench.core.schema import Input
from veribench.utils.inputs.arrays import make_array
from veribench.utils.inputs.shapes import concrete_inputs
from veribench.utils.models.lookup import resolve

import numpy as np
import pytest

import onnx_graphs
from helpers import BRIEF, plan
from onnx_graphs import INT64, STRING, node, noise, tensor


def one_picture():
    nodes = [node("Unsqueeze", ["x", "axes"], ["u"]), node("Conv", ["u", "w"], ["y"])]
    return onnx_graphs.save("m.onnx", nodes, [tensor("x", [3, 8, 8])], axes=[0], w=noise(2, 3, 3, 3))


def convolution(shape):
    return onnx_graphs.save("m.onnx", [node("Conv", ["x", "w"], ["y"])], [tensor("x", shape)], w=noise(2, 3, 1))


def steps_through_a_linear_layer():
    nodes = [
        node("Gemm", ["x", "m"], ["h"]),
        node("Unsqueeze", ["h", "axes"], ["u"]),
        node("LSTM", ["u", "w", "r"], ["y"]),
    ]
    return onnx_graphs.save(
        "m.onnx", nodes, [tensor("x", [50, 8])], m=noise(8, 8), axes=[1], w=noise(1, 8, 8), r=noise(1, 8, 2)
    )


def frames_of_one_clip():
    nodes = [node("Squeeze", ["x", "axes"], ["u"]), node("Conv", ["u", "w"], ["y"])]
    return onnx_graphs.save("m.onnx", nodes, [tensor("x", [1, 16, 3, 8, 8])], axes=[0], w=noise(2, 3, 3, 3))


@pytest.mark.parametrize(
    ("build", "words", "batch", "is_a_guess"),
    [
        (lambda: onnx_graphs.lstm("m.onnx", [50, 2, 8]), [], 2, False),
        (lambda: onnx_graphs.lstm("m.onnx", [50, 2, 8], layout=1), [], 50, False),
        (lambda: onnx_graphs.lstm("m.onnx", [5, 8, 30], node("Transpose", ["x"], ["t"], perm=[2, 0, 1])), [], 5, False),
        (lambda: onnx_graphs.lstm("m.onnx", [50, 2, 8]), ["--batch-axis", "0"], 50, False),
        (one_picture, [], 1, False),
        (steps_through_a_linear_layer, [], 1, False),
        (frames_of_one_clip, [], 1, True),
        (lambda: convolution([1, 3, "N"]), ["--shape", "1,3,1024"], 1, False),
        (lambda: onnx_graphs.relu("m.onnx", tensor("x", [1, "N", 64])), ["--shape", "1,500,64"], 1, True),
        (lambda: onnx_graphs.relu("m.onnx", tensor("x", ["N", 64])), ["--shape", "500,64"], 500, False),
        (lambda: onnx_graphs.lstm("m.onnx", ["n", 2, 8]), ["--shape", "50,2,8"], 2, False),
        (lambda: onnx_graphs.lstm("m.onnx", [None, None, 8]), ["--shape", "B,50,8"], 1, True),
        (lambda: onnx_graphs.relu("m.onnx", tensor("x", ["num_boxes", 4])), ["--shape", "20,4"], 1, True),
        (lambda: onnx_graphs.relu("m.onnx", tensor("x", [7, "batch_size", 2])), [], 1, False),
        (lambda: onnx_graphs.relu("m.onnx", tensor("x", ["num_samples"])), ["--shape", "16000"], 1, False),
        (lambda: onnx_graphs.relu("m.onnx", tensor("x", ["frames", 80])), ["--shape", "300,80"], 1, True),
        (lambda: onnx_graphs.relu("m.onnx", tensor("x", [16000])), [], 1, True),
        (lambda: onnx_graphs.relu("m.onnx", tensor("x", [6, 4, 2])), [], 6, True),
        (lambda: onnx_graphs.relu("m.onnx", tensor("x", [6, 4, 2])), ["--batch-axis", "1"], 4, False),
        (lambda: onnx_graphs.relu("m.onnx", tensor("x", [6, 4, 2])), ["--batch-axis", "none"], 1, False),
        (lambda: onnx_graphs.relu("m.onnx", tensor("x", [6, 4, 2])), ["--set", "batch_axis=0"], 6, False),
    ],
)
def test_the_batch_axis_is_found_by_its_name_or_its_use_in_the_graph(build, words, batch, is_a_guess):
    (cell,) = plan(["--model", build(), *words]).cells
    assert (cell.skip, cell.spec.batch_size) == (None, batch)
    assert ("guessed batch" in cell.warning_kinds.values()) == is_a_guess


def arrays_for(*words):
    """What the first cell would be fed."""
    cell = plan(words).cells[0]
    assert not cell.skip
    spec = cell.spec
    own = resolve(spec.source, None, "none")[0].inputs
    inputs, _ = concrete_inputs(own, spec.inputs, spec.batch_size, True, spec.batch_axis)
    return {each.name: make_array(each, position) for position, each in enumerate(inputs)}


def test_a_sequence_is_never_taken_for_the_batch():
    model = onnx_graphs.lstm("m.onnx", ["sequence", "batch", 8])
    assert "--shape x=SEQUENCE,B,8 " in plan(["--model", model]).cells[0].skip
    assert arrays_for("--model", model, "--shape", "50,B,8", "--batch_size", 3)["x"].shape == (50, 3, 8)
    assert "named sequence, so it is not the batch" in plan(["--model", model, "--shape", "B,4,8"]).cells[0].skip
    assert "no batch axis" in plan(["--model", one_picture(), "--batch_size", 3]).cells[0].skip
    with pytest.raises(UsageError, match="no input has such an axis"):
        plan(["--model", model, "--batch-axis", 3])


def hint_in(text, flag):
    return shlex.split(re.search(rf"{flag} .*?(?= with your|$)", text)[0])


@pytest.mark.parametrize(
    ("inputs", "shapes"),
    [
        ([tensor("x", [-1, 3, -1, -1])], [(1, 3, 224, 224)]),
        ([tensor("in put:0", [None, None, None, 3])], [(1, 224, 224, 3)]),
        ([tensor("a", ["N", "max len"]), tensor("b", ["N", "max len"]), tensor("c", ["N", None])], [(1, 128)] * 3),
        (
            [tensor("a", ["b", "seq"]), tensor("past", ["b", "past_seq", 4]), tensor("c", ["b", "past_seq + 1"])],
            [(1, 128), (1, 0, 4), (1, 128)],
        ),
    ],
)
def test_the_hint_for_a_shape_can_be_typed_as_printed(inputs, shapes):
    model = onnx_graphs.relu("m.onnx", *inputs)
    hint = hint_in(plan(["--model", model]).cells[0].skip, "--shape")
    assert [array.shape for array in arrays_for("--model", model, *hint).values()] == shapes


def test_a_repeated_input_name_starts_a_new_cell_and_each_model_gets_its_own_shapes():
    first = onnx_graphs.relu("a.onnx", tensor("ids", ["b", "n1"]), tensor("past", ["b", "n2"]))
    second = onnx_graphs.relu("b.onnx", tensor("image", ["b", "side"]))
    cells = plan(["--model", first, second, "--shape", "ids=B,4", "past=B,0", "ids=B,8", "image=B,5"]).cells
    assert [(cell.id.rpartition("/")[2], cell.skip) for cell in cells] == [
        ("shape=ids:Bx4 past:Bx0", None),
        ("shape=ids:Bx8 past:Bx0", None),
        ("shape=image:Bx5", None),
    ]


@pytest.mark.parametrize(
    ("name", "data", "shape"),
    [
        ("input_lengths", tensor("input", ["batch", "phonemes"]), "B,37"),
        ("length", tensor("audio_signal", ["batch", 80, None]), "B,80,37"),
        ("x_lens", tensor("x", ["N", "T", 80]), "B,37,80"),
        ("seqLen", tensor("x", ["time", "batch", 512]), "37,B,512"),
    ],
)
def test_a_length_input_follows_the_axis_that_it_measures(name, data, shape):
    words = [
        "--model",
        onnx_graphs.relu("m.onnx", data, tensor(name, ["batch"], INT64)),
        "--shape",
        shape,
        "--batch_size",
        2,
    ]
    assert arrays_for(*words)[name].tolist() == [37, 37]
    assert plan(words).cells[0].warnings == []


def test_the_graph_identifies_length_inputs_and_the_range_of_token_ids():
    nodes = [node("Gather", ["table", "ids"], ["e"]), node("Slice", ["x", "start", "n", "axes"], ["y"])]
    inputs = [tensor("x", ["b", 9, 50]), tensor("n", [1], INT64), tensor("ids", ["b", 500], INT64)]
    arrays = arrays_for("--model", onnx_graphs.save("m.onnx", nodes, inputs, start=[0], axes=[1], table=noise(20, 2)))
    assert (arrays["n"].tolist(), set(arrays["ids"].flat)) == ([9], set(range(20)))


@pytest.mark.parametrize("name", ["scales", "onnx::Mul_1.2"])
def test_an_invented_value_gives_a_warning_with_the_flag_that_sets_it(name):
    words = ["--model", onnx_graphs.relu("m.onnx", tensor("x", ["b", 64]), tensor(name, [3]), tensor("sr", [], INT64))]
    (warning,) = plan(words).cells[0].warnings
    assert name in warning
    assert "sr is 16000" in warning
    hint = hint_in(warning, "--set")
    assert (plan([*words, *hint]).cells[0].warnings, arrays_for(*words, *hint)[name].tolist()) == ([], [1, 1, 1])


def test_a_list_or_a_file_of_the_whole_shape_is_used_as_it_is():
    model = onnx_graphs.relu("m.onnx", tensor("x", ["b", 3]), tensor("scales", [3]), tensor("mel", ["time", "b", 2]))
    np.save("scales.npy", [0.5, 1, 2])
    np.save("mel.npy", mel := noise(7, 5, 2))
    for given in ("value=[0.5,1,2]", "file=scales.npy"):
        arrays = arrays_for(
            "--model", model, "--batch_size", 2, "--set", f"inputs.scales.{given}", "inputs.mel.file=mel.npy"
        )
        assert (arrays["scales"].tolist(), arrays["mel"].tolist()) == ([0.5, 1, 2], mel[:, :2].tolist())
    for value, cause in {"[1,2]": "has the shape 3, not 2", "[[1],[1,2]]": "no number or even list"}.items():
        with pytest.raises(UsageError, match=cause):
            plan(["--model", model, "--set", f"inputs.scales.value={value}"])
    assert make_array(Input(shape=[2, 2], value=[3, 4], dtype="int64"), 0).tolist() == [[3, 4], [3, 4]]


def test_audio_in_a_file_is_not_truncated_to_one_sample():
    np.save("wav.npy", noise(16000))
    words = ["--model", onnx_graphs.relu("m.onnx", tensor("wav", [None])), "--set", "inputs.wav.file=wav.npy"]
    assert arrays_for(*words)["wav"].shape == (16000,)


def test_a_length_input_that_names_no_other_input_is_a_guess():
    model = onnx_graphs.relu("m.onnx", tensor("x", ["batch", 16]), tensor("output_length", [], INT64))
    assert "output_length is 16" in plan(["--model", model]).cells[0].warnings[0]


@pytest.mark.model
def test_inputs_are_stored_and_shown_and_a_failure_names_invented_values(bench):
    nodes = [node("Slice", ["x", "start", "length", "axes"], ["y"])]
    onnx_graphs.save("cut.onnx", nodes, [tensor("x", ["b", "time"]), tensor("length", [1], INT64)], start=[0], axes=[1])
    onnx_graphs.save(
        "fold.onnx", [node("Reshape", ["v", "to"], ["y"])], [tensor("v", ["b", 9]), tensor("to", [2], INT64)]
    )
    outcome = bench("--model", "cut.onnx", "fold.onnx", "--shape", "x=B,TIME", *BRIEF)
    cut, fold = outcome.results
    told = [(each["name"], each["shape"], each["shape_from"], each.get("value")) for each in cut["inputs"]]
    assert told == [("x", [1, 128], "guess", None), ("length", [1], "graph", 128)]
    for text in (outcome.out, *(outcome.run_file.with_suffix(end).read_text() for end in (".md", ".html"))):
        assert "x 1x128 (guess), length=128" in text
    row = next(csv.DictReader(outcome.run_file.with_suffix(".csv").open()))
    assert (row["inputs"], row["inputs_from"]) == ("x 1x128; length 1=128", "guess; graph")
    assert (fold["status"], fold["fault"]) == ("FAIL", "exception")
    assert "invented values: to is noise" in fold["reason"]


def test_a_text_input_is_skipped_on_a_runtime_without_string_support():
    model = onnx_graphs.save("m.onnx", [node("Identity", ["words"], ["y"])], [tensor("words", ["b"], STRING)])
    on_onnx, on_openvino = plan(["--model", model, "--framework", "onnx", "openvino"]).cells
    assert (on_onnx.skip, on_openvino.skip.startswith("input words is text")) == (None, True)


@pytest.mark.parametrize(
    ("fields", "values"),
    [
        ({"value": 0}, {0}),
        ({"dtype": "int64"}, {0, 1}),
        ({"dtype": "int64", "name": "attention_mask"}, {1}),
        ({"dtype": "long", "range": [5, 7]}, {5, 6, 7}),
    ],
)
def test_generated_values_follow_the_dtype_name_and_range(fields, values):
    assert set(make_array(Input(shape=[4, 50], **fields), 0).flat) == values


def test_given_inputs_replace_guesses_and_the_batch_may_come_second():
    (ids,), _ = concrete_inputs([Input(name="ids", shape="B,4", range=(0, 9))], [Input(name="ids", value=0)], 1, False)
    assert (ids.range, ids.value) == (None, 0)
    graph = [Input.model_construct(name="x", shape=[10, "batch", 8])]
    assert concrete_inputs(graph, [Input(shape="10,B,8")], 2, has_graph=True)[1] == {"batch": 2}

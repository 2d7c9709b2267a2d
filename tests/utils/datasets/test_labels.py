"""Matching a dataset's labels to a model's classes, by name, by index or by a guess that the outputs confirm."""

import json
from collections import Counter
from pathlib import Path

from veribench.benchmarks.quality.class_prediction import confirm_class_order
from veribench.core.common.errors import SkipModel, UsageError
from veribench.utils.datasets.class_lists import parse_label_file
from veribench.utils.datasets.labels import LabelMatch, Labels, candidate_matches, match_labels

import numpy as np
import onnx
import pytest
from onnx.helper import make_node as node
from PIL import Image

import onnx_graphs
from helpers import BRIEF, plan

AS_TEXT = sorted(map(str, range(12)))


@pytest.mark.parametrize(
    ("labels", "classes", "indices"),
    [
        (["positive", "Negative"], ["NEGATIVE", "POSITIVE"], [1, 0]),
        (["1.0", "0"], ["NEGATIVE", "POSITIVE"], [1, 0]),
        (["T-shirt_top"], ["Shirt", "T-shirt/top"], [1]),
        (["tench"], ["goldfish", "tench, Tinca tinca"], [1]),
        (["1", "2", "3"], ["1 star", "2 stars", "3 stars"], [0, 1, 2]),
    ],
)
def test_labels_match_by_name_or_index(labels, classes, indices):
    assert match_labels(labels, classes) == dict(zip(labels, indices, strict=True))


@pytest.mark.parametrize(
    ("labels", "classes", "cause"),
    [
        (["1", "2"], ["1 star", "2 stars", "3 stars"], "label 1 is ambiguous"),
        (["crane"], ["crane", "stork", "crane"], "fits classes 0 .* and 2"),
        (["good", "NEGATIVE"], ["NEGATIVE", "POSITIVE"], "no class of the model matches good"),
    ],
)
def test_an_ambiguous_match_is_an_error_that_lists_labels_and_classes(labels, classes, cause):
    with pytest.raises(UsageError, match=cause) as raised:
        match_labels(labels, classes)
    assert f"labels are {', '.join(sorted(labels))}. The model's classes are {', '.join(classes)}." in str(raised.value)


def test_a_vowel_sign_is_part_of_a_label():
    assert match_labels(["दिल।"], ["दाल", "दिल"]) == {"दिल।": 1}


@pytest.mark.parametrize(
    "text",
    [
        "cat\r\n\r\nsea lion\r\ndog\r\n",
        "0 cat\n1 sea lion\n2 dog",
        "id,name\n2,dog\n0,cat\n1,sea lion",
        "0: 'cat',\n1: 'sea lion',\n2: 'dog',",
        "cat\t0\nsea lion\t1\ndog\t2",
        "{0: 'cat',\n 1: 'sea lion',\n 2: 'dog'}",
        '{"dog": 2, "cat": 0, "sea lion": 1}',
        '["cat", "sea lion", "dog"]',
    ],
)
def test_every_format_of_label_file_gives_the_same_classes(text):
    assert parse_label_file(text) == ["cat", "sea lion", "dog"]


def test_a_number_that_is_part_of_a_name_stays():
    assert parse_label_file("0 stars\n1 star\n2 stars") == ["0 stars", "1 star", "2 stars"]
    from_one = parse_label_file("1: cat\n2: dog\n3: fox")
    assert candidate_matches(Labels(["dog"], [], False), from_one)[0].classes == {"dog": 1}
    with pytest.raises(UsageError, match="label 1 is ambiguous"):
        candidate_matches(Labels(["1", "2"], [], False), from_one)


@pytest.mark.parametrize(
    ("labels", "classes", "indices", "is_a_guess"),
    [
        (Labels(["False", "True"], [], False), ["LABEL_0", "LABEL_1"], [0, 1], False),
        (Labels(["False", "True"], [], False), ["true", "false"], [1, 0], False),
        (Labels(["False", "True"], [], False), ["spam", "ham"], [0, 1], True),
        (Labels(["bad", "good"], ["good", "bad"], False), ["bad", "good"], [0, 1], False),
        (Labels(["neg", "pos"], ["pos", "neg"], False), ["NEGATIVE", "POSITIVE"], [1, 0], True),
        (Labels(["10", "2"], [], True), AS_TEXT, [2, 4], False),
        (Labels(["1", "2"], [], True), ["a", "b", "c"], [1, 2], True),
    ],
)
def test_a_match_that_the_files_do_not_state_is_marked_as_a_guess(labels, classes, indices, is_a_guess):
    match = candidate_matches(labels, classes)[0]
    assert ([match.classes[name] for name in labels.names], bool(match.guess)) == (indices, is_a_guess)


def test_a_guess_among_a_thousand_classes_is_judged_by_two_samples_of_each():
    rng, match = np.random.default_rng(0), LabelMatch({str(n): n for n in range(1000)}, 1000, "a guess")
    rights = rng.integers(0, 1000, 2000)
    answers = np.where(rng.random(2000) < 0.7, rights, rng.integers(0, 1000, 2000))
    confirm_class_order(match, Counter(zip(rights, answers, strict=True)))
    with pytest.raises(SkipModel, match="do not confirm"):
        confirm_class_order(match, Counter(zip(np.where(rights < 200, rights, 1199 - rights), answers, strict=True)))


def bars(outputs, names=None):
    """Class n lights column n of an image. `outputs` are the model's classes, and val/ has all but class 7."""
    weights = np.zeros((3, 16, 16, 12), np.float32)
    weights[:, :, list(map(int, outputs)), range(12)] = 1
    nodes = [node("Flatten", ["x"], ["flat"]), node("MatMul", ["flat", "w"], ["y"])]
    model = onnx.load(
        onnx_graphs.save("m.onnx", nodes, [onnx_graphs.tensor("x", [1, 3, 16, 16])], w=weights.reshape(768, 12))
    )
    onnx.helper.set_model_props(model, {"names": str(dict(enumerate(outputs)))} if names else {})
    onnx.save(model, "m.onnx")
    settings = {"image_processor_type": "ViTImageProcessor", "size": {"height": 16, "width": 16}}
    Path("preprocessor_config.json").write_text(json.dumps(settings))
    for name in set(outputs) - {"7"}:
        Path("val", name).mkdir(parents=True)
        for shade in range(3):
            pixels = np.full((16, 16), shade, np.uint8)
            pixels[:, int(name)] = 250
            Image.fromarray(pixels).save(f"val/{name}/{shade}.png")
    return ["--model", "m.onnx", "--data", "val", *BRIEF]


@pytest.mark.model
def test_numbered_folders_follow_the_names_in_the_file_and_the_plan_shows_how(bench):
    words = bars(AS_TEXT[::-1], names=True)
    notes = " ".join(plan(words).cells[0].data_notes)
    assert "val has 33 rows of images, labelled by their folders" in notes and "9 -> 0 (9), 8 -> 1 (8)" in notes
    assert bench(*words).result["metrics"]["accuracy_percent"] == 100


@pytest.mark.model
@pytest.mark.parametrize(("outputs", "accuracy"), [(AS_TEXT, 100), (AS_TEXT[::-1], None)])
def test_numbered_folders_without_names_are_confirmed_or_refused(bench, outputs, accuracy):
    result = bench(*bars(outputs)).result
    assert result["metrics"].get("accuracy_percent") == accuracy
    assert accuracy or "do not confirm" in result["reason"]


@pytest.mark.model
@pytest.mark.parametrize(
    "values", [np.arange(32), np.arange(32) * 10 - 50, np.array([f"kind {n}" for n in range(32)], object)]
)
def test_a_model_that_outputs_only_its_predicted_class_gets_an_accuracy(bench, values):
    nodes = [node("ArgMax", ["h"], ["index"], axis=1, keepdims=0), node("Gather", ["values", "index"], ["y"])]
    onnx_graphs.product("m.onnx", *nodes, outputs=[onnx.helper.make_empty_tensor_value_info("y")], values=values)
    x = onnx_graphs.noise(40, 32)
    right = (x @ onnx_graphs.noise(32, 32)).argmax(axis=1)
    right[:10] = (right[:10] + 1) % 32
    np.savez("val.npz", x=x, target=np.array(values[right].tolist()))
    result = bench("--model", "m.onnx", "--data", "val.npz", "--columns", "label=target", *BRIEF).result
    assert (result["metrics"]["accuracy_percent"], "kl_divergence" in result["metrics"]) == (75, False)


def test_a_first_line_without_an_index_is_a_class_unless_it_is_a_header():
    assert candidate_matches(Labels(["cat", "dog"], [], False), parse_label_file("background\n1 cat\n2 dog"))[
        0
    ].classes == {
        "cat": 1,
        "dog": 2,
    }


def test_numeric_class_names_in_parquet_may_be_indices_or_positions():
    ways = candidate_matches(Labels(["10", "2"], AS_TEXT, False), [f"LABEL_{n}" for n in range(12)])
    assert [(way.classes, bool(way.guess)) for way in ways] == [({"10": 10, "2": 2}, True), ({"10": 2, "2": 4}, True)]
    (way,) = candidate_matches(Labels(["1", "2"], ["1", "2", "3"], False), ["a", "b", "c"])
    assert (way.classes, bool(way.guess)) == ({"1": 0, "2": 1}, True)

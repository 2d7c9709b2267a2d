"""Text classification with a real sentiment model, on its known answers and on labelled reviews."""

import json
import shutil

from veribench.benchmarks.workloads.text_classification import sentiment_of_label

import numpy as np
import pytest

import labelled_data
from helpers import BRIEF, CPU, check, hub_model

SENTIMENT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


@pytest.mark.model
def test_sentiment_is_checked_both_ways_even_at_batch_1(bench):
    hub_model(SENTIMENT)
    for result in bench("--model", SENTIMENT, "--batch_size", 1, 3, *CPU).passed():
        assert check(result, "glowing_review")["detail"] == "rated POSITIVE"
        assert check(result, "damning_review")["detail"] == "rated NEGATIVE"


@pytest.mark.model
def test_swapped_sentiment_labels_fail(bench):
    folder = shutil.copytree(hub_model(SENTIMENT), bench.cwd / "swapped")
    config = json.loads((folder / "config.json").read_text()) | {"id2label": {"0": "POSITIVE", "1": "NEGATIVE"}}
    (folder / "config.json").write_text(json.dumps(config))
    result = bench("--model", folder, "--framework", "pytorch", "--batch_size", 1, *CPU).result
    assert "glowing_review (rated NEGATIVE); damning_review (rated POSITIVE)" in result["reason"]


@pytest.mark.parametrize(
    ("labels", "moods"),
    [
        (["1 star", "2 stars", "3 stars", "4 stars", "5 stars"], ["damning", "damning", None, "glowing", "glowing"]),
        (["Very Negative", "neutral", "POS"], ["damning", None, "glowing"]),
        (["LABEL_0", "LABEL_1"], [None, None]),
        (["entailment", "negation"], [None, None]),
    ],
)
def test_the_polarity_of_a_label_is_read_from_its_name(labels, moods):
    assert [sentiment_of_label(label) for label in labels] == moods


SST2 = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


@pytest.mark.model
def test_accuracy_on_reviews_from_a_spreadsheet_matches_transformers(bench):
    import transformers

    rows = labelled_data.reviews()[::20]
    labelled_data.save_table("reviews.csv", rows, ("Text", "Label"), "utf-8-sig", delimiter=";")
    rated = transformers.pipeline("text-classification", hub_model(SST2))([text for text, _ in rows])
    accuracy = 100 * np.mean([each["label"].lower() == label for each, (_, label) in zip(rated, rows, strict=True)])
    (result,) = bench(
        "--model", SST2, "--data", "reviews.csv", "--framework", "pytorch", "--batch_size", 2, *BRIEF
    ).passed()
    assert result["metrics"]["accuracy_percent"] == pytest.approx(accuracy)
    assert accuracy > 70

    labelled_data.save_table("moods.csv", [("Fine.", "happy"), ("Awful.", "sad")])
    outcome = bench("--model", SST2, "--data", "moods.csv")
    assert (outcome.code, "labels are happy, sad. The model's classes are NEGATIVE, POSITIVE" in outcome.err) == (
        2,
        True,
    )

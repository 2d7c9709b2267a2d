"""Labelled data as Hugging Face's `datasets` and training frameworks lay it out, and the columns that are read."""

import io
import json
from pathlib import Path

from veribench.core.common.errors import UsageError
from veribench.utils.datasets.sampling import RowIndex, open_source
from veribench.utils.options.merge import Config

import numpy as np
import pytest
from PIL import Image

from labelled_data import drawn, save_table

QUESTIONS = [(f"Where does river {n} end?", f"River {n} ends in the sea.", ("yes", "no")[n % 2]) for n in range(8)]
NAMES = ["dog", "cat"]


def png(shade):
    Image.new("L", (4, 4), shade).save(file := io.BytesIO(), "png")
    return file.getvalue()


def images(*names):
    for shade, name in enumerate(names):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(png(shade))


def labelled(path, columns=None):
    return sorted((Path(row.file).name, row.answer) for row in drawn(path, columns=columns)[1])


def hub_table(labels, **columns):
    import datasets

    table = datasets.Dataset.from_dict({**columns, "label": labels})
    table = table.cast_column("label", datasets.ClassLabel(names=NAMES))
    return table.cast_column("image", datasets.Image()) if "image" in columns else table


def test_a_parquet_file_gives_class_names_and_unlabelled_rows_are_left_out():
    hub_table([1, 0, -1], text=["Meow.", "Woof.", "Hm."]).to_parquet("a.parquet")
    index = RowIndex(open_source("a.parquet"), "label")
    assert sorted((row.text, row.answer) for row in index.draw(9)[1]) == [("Meow.", "cat"), ("Woof.", "dog")]
    assert (index.left_out, index.known_labels.order) == ("1 without a label (row 3)", NAMES)


def test_parquet_shards_with_embedded_images_give_the_same_samples_as_class_folders(tmp_path):
    images(*(f"val/{NAMES[n % 2]}/{n}.png" for n in range(12)))
    table = hub_table([n % 2 for n in range(12)], image=[{"bytes": png(n), "path": None} for n in range(12)])
    for number in range(2):
        table.shard(2, number).to_parquet(f"hub/data/test-0000{number}-of-00002.parquet")
    wanted = [(row.content, row.answer) for row in drawn("val", 7)[1]]
    assert [(row.content, row.answer) for row in drawn("hub/data", 7)[1]] == wanted

    table.to_parquet("hub/data/train-00000-of-00001.parquet")
    with pytest.raises(UsageError, match=r"several splits .* such as '.*hub.data.test-\*\.parquet'"):
        drawn("hub")
    rows = RowIndex(open_source("hub/data/test-*.parquet"), "label").draw(7, unpack_to=tmp_path)[1]
    assert [(row.content, row.answer) for row in rows] == wanted
    assert {(tmp_path / row.file).read_bytes() for row in rows} < set(map(png, range(12)))


def test_embedded_audio_is_preferred_to_a_stale_file_path():
    import pandas

    clips = [{"bytes": b"fLaC%d" % n, "path": f"{n}.flac"} for n in range(2)]
    columns = {"file": ["/gone/0.flac", "/gone/1.flac"], "audio": clips, "text": ["ONE", "TWO"], "speaker_id": [7, 7]}
    pandas.DataFrame(columns).to_parquet("a.parquet")
    data, rows = drawn("a.parquet")
    assert (data.kind, data.target, {row.answer for row in rows}) == ("audio", "transcript", {"ONE", "TWO"})


@pytest.mark.parametrize("name", ["metadata.csv", "metadata.jsonl"])
def test_a_folders_metadata_gives_the_labels_that_hugging_face_reads(name, tmp_path):
    import datasets
    import pandas

    images("val/first/1.png", "val/second/2.png", "val/second/unlisted.png")
    listed = pandas.DataFrame({"file_name": ["first/1.png", "second/2.png"], "label": NAMES})
    listed.to_csv(f"val/{name}", index=False) if "csv" in name else listed.to_json(
        f"val/{name}", lines=True, orient="records"
    )
    theirs = datasets.load_dataset("imagefolder", data_dir="val", split="train", cache_dir=tmp_path / "cache")
    assert labelled("val") == sorted((Path(row["image"].filename).name, row["label"]) for row in theirs)
    assert RowIndex(open_source("val"), "label").left_out == f"1 not in {name} (second/unlisted.png)"


def test_split_folders_are_not_classes_but_a_class_may_be_named_train():
    images("all/train/cat/1.png", "all/val/cat/2.png", "all/val/dog/3.png")
    with pytest.raises(UsageError, match=r"several splits \(train, val\).* such as .*all.val\."):
        drawn("all")
    assert labelled("all/val") == [("2.png", "cat"), ("3.png", "dog")]
    save_table("all/metadata.csv", [("train/cat/1.png", "a"), ("val/cat/2.png", "b")], ("file_name", "label"))
    assert labelled("all/val") == [("2.png", "b")]
    images("one/val/train/1.png", "one/val/bus/2.png")
    assert labelled("one") == [("1.png", "train"), ("2.png", "bus")]


@pytest.mark.parametrize(
    "header", ["sentence1 sentence2", "premise hypothesis", "question sentence", "query passage", "text text_pair"]
)
def test_pairs_of_texts_are_read_whole_and_in_order(header):
    first, second = header.split()
    save_table(
        "a.csv", [(n, b, a, label) for n, (a, b, label) in enumerate(QUESTIONS)], ("idx", second, first, "label")
    )
    data, rows = drawn("a.csv")
    assert sorted((row.text, row.text_pair, row.answer) for row in rows) == QUESTIONS
    assert data.has_pairs and not open_source("a.csv").column_warnings


@pytest.mark.parametrize(
    ("header", "role", "advice", "answers"),
    [
        (("text", "context", "label"), "text_pair", "text_pair=context", [{"text_pair": "context"}, {"text_pair": ""}]),
        (("text", "text_pair", "stars"), "label", "label=stars", [{"label": "stars"}, {"label": ""}]),
    ],
)
def test_a_column_that_may_matter_is_asked_about_until_it_is_answered(header, role, advice, answers):
    save_table("a.csv", QUESTIONS, header)
    assert f"Add --columns {advice} to use it" in open_source("a.csv").column_warnings[role]
    used, left_out = (open_source("a.csv", columns) for columns in answers)
    assert (role in used.columns, role in left_out.columns, used.column_warnings, left_out.column_warnings) == (
        True,
        False,
        {},
        {},
    )


def test_ids_dates_and_measurements_need_no_question():
    extras = [(n, f"u{n % 2}", "2024-01-01 10:00", "test", np.pi * n) for n in range(8)]
    rows = [(*extra, text) for extra, (text, *_) in zip(extras, QUESTIONS, strict=True)]
    assert not open_source(
        save_table("a.csv", rows, ("", "userId", "created_at", "split", "weight", "text"))
    ).column_warnings


def test_named_columns_are_found_or_the_mistake_is_named():
    save_table("a.csv", [("Fine.", 1), ("Poor.", 0)], ("Review Text", "2024"))
    for given in (["text=Review Text", "label=2024"], "text=review text, label=2024"):
        rows = drawn("a.csv", columns=Config(columns=given).columns)[1]
        assert sorted((row.text, row.answer) for row in rows) == [("Fine.", "1"), ("Poor.", "0")]
    with pytest.raises(UsageError, match="has no column 2025; it has Review Text, 2024"):
        drawn("a.csv", columns={"text": "Review Text", "label": "2025"})
    Path("a.txt").write_text(json.dumps(NAMES))
    with pytest.raises(UsageError, match="--columns label does not apply"):
        drawn("a.txt", columns={"label": "y"})
    with pytest.raises(ValueError, match="has the role labels"):
        Config(columns="labels=y")

"""A user's data, as people really save it."""

import json
import random
import tracemalloc
from pathlib import Path

from veribench.benchmarks.scoring.encoders import read_picture
from veribench.core.errors import Unavailable, UsageError
from veribench.utils.datasets.draw import Index, open_source
from veribench.utils.datasets.labels import match_labels

import numpy as np
import pytest
from PIL import Image

import graphs
from helpers import plan
from labelled_data import save_table

ROWS = [('Good, really; "good"', "pos"), ("Très mauvais", "neg"), ("two\nlines", "pos"), ("=1+1", "neg")]


def drawn(path, samples=2000, held_out=False):
    source = open_source(str(path))
    return Index(source, source.answers).draw(samples, held_out)


def contents(path):
    return sorted((row.text, row.answer) for row in drawn(path)[1])


def parquet(path):
    import pandas

    pandas.DataFrame(ROWS, columns=["text", "label"]).to_parquet(path)
    return path


def written(path, text, encoding="utf-8"):
    Path(path).write_bytes(text.encode(encoding))
    return path


@pytest.mark.parametrize(
    "save",
    [
        lambda: save_table("a.csv", ROWS),
        lambda: save_table("a.CSV", ROWS, ("Text ", "Label"), "utf-8-sig", delimiter=";"),
        lambda: save_table("a.tsv", ROWS, delimiter="\t", lineterminator="\n"),
        lambda: save_table("a.txt", ROWS, encoding="utf-16", delimiter="\t"),
        lambda: save_table(
            "a.csv", [*((n, *row, "") for n, row in enumerate(ROWS)), [""] * 4], ("", "text", "label", "")
        ),
        lambda: written("a.csv", "sep=;\r\n" + Path(save_table("b.csv", ROWS, delimiter=";")).read_bytes().decode()),
        lambda: written(
            "a.jsonl", "".join(json.dumps({"label": b, "text": a}) + "\r\n\r\n" for a, b in ROWS), "utf-8-sig"
        ),
        lambda: parquet("a.parquet"),
    ],
)
def test_every_way_of_saving_a_table_reads_alike(save):
    assert contents(save()) == sorted(ROWS)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.csv", b"review,stars\nfine,3\n", "no column `text` or `file`; it begins with 'review,stars'"),
        ("a.csv", b"text,label\nfine, really,pos\n", "line 2 of .* has 3 fields"),
        ("a.csv", b'text,label\n"fine,pos\nbad,neg\n', "line 2 of .* stray quotation mark"),
        ("a.csv", "text,label\ntrès bon,pos\n".encode("cp1252"), "Save it as UTF-8"),
        ("a.csv", b"text,label\n", "has no rows"),
        ("a.jsonl", b'{"text": "a"}\n{"text": "b', "line 2 of .* not a whole JSON object"),
        ("a.parquet", b"PAR1", "not a whole Parquet file"),
        ("a.npz", b"PK", "not a whole .npz file"),
        ("a.xlsx", b"PK", "no kind of data"),
        ("a.txt", b"\n\n", "no sample that can be used"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(name, content, cause):
    Path(name).write_bytes(content)
    with pytest.raises(UsageError, match=cause):
        drawn(name)


def test_the_draw_follows_the_content_and_keeps_calibration_apart():
    lines = [f"sentence {n}" for n in range(300)]
    first, rows = drawn(written("a.txt", "\n".join(lines)), 50)
    random.Random(0).shuffle(lines)
    second, same = drawn(written("b.txt", "\r\n".join(lines)), 50)
    assert (first.digest, [row.text for row in rows]) == (second.digest, [row.text for row in same])
    assert first.digest != drawn("a.txt", 51)[0].digest
    assert len({row.text for row in [*drawn("a.txt", 270)[1], *drawn("a.txt", 30, held_out=True)[1]]}) == 300


def test_memory_does_not_follow_the_size_of_the_data():
    written("big.txt", "".join(f"{n} {'word ' * 400}\n" for n in range(10_000)))
    np.savez("big.npz", x=np.random.default_rng(0).random((5000, 500)))
    for name in ("big.txt", "big.npz"):
        tracemalloc.start()
        assert drawn(name, 10)[0].rows >= 5000
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < Path(name).stat().st_size / 10


def test_what_is_no_sample_is_counted_and_named():
    for name in ("cat/1.png", "cat/._1.png", "dog/2.PNG", "loose.png"):
        (path := Path("val", name)).parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (2, 2), len(name)).save(path)
    Path("val/dog/notes.docx").touch()
    index = Index(open_source("val"), "label")
    assert (index.rows, index.labels) == (2, {"cat", "dog"})
    assert set(index.left_out.split("; ")) == {"2 stray (cat/._1.png, dog/notes.docx)", "1 without a label (loose.png)"}
    save_table("val/files.csv", [("cat\\1.png", "cat"), ("gone.png", "dog")], ("file", "label"))
    assert Index(open_source("val/files.csv"), "label").left_out == "1 missing (gone.png)"


def test_a_picture_is_upright_and_sixteen_bits_are_scaled():
    exif = Image.Exif()
    exif[0x0112] = 6  # on its side
    Image.new("RGB", (4, 2)).save("side.jpg", exif=exif)
    Image.fromarray(np.full((2, 2), 0x8000, np.uint16)).save("deep.png")
    assert (read_picture("side.jpg").size, read_picture("deep.png").getpixel((0, 0))) == ((2, 4), (128, 128, 128))


@pytest.mark.parametrize("dtype", [np.int32, np.float32])
def test_a_picture_with_no_set_white_is_refused(dtype):
    Image.fromarray(np.ones((2, 2), dtype)).save("wide.tif")
    with pytest.raises(Unavailable, match="32-bit pixels"):
        read_picture("wide.tif")


def test_pairs_of_texts_are_not_read_as_their_first():
    save_table("pairs.csv", [("Why?", "Because.", "1")], ("text", "text_pair", "label"))
    with pytest.raises(UsageError, match="holds pairs of texts"):
        drawn("pairs.csv")


def test_a_vowel_sign_is_part_of_a_label():
    assert match_labels(["दिल।"], ["दाल", "दिल"]) == {"दिल।": 1}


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
def test_a_doubtful_match_is_an_error_that_shows_both_sides(labels, classes, cause):
    with pytest.raises(UsageError, match=cause) as raised:
        match_labels(labels, classes)
    assert f"labels are {', '.join(sorted(labels))}. The model's classes are {', '.join(classes)}." in str(raised.value)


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
def test_options_that_cannot_work_are_refused(words, cause):
    np.savez("a.npz", x=graphs.noise(9, 32))
    np.savez("two.npz", x=graphs.noise(9, 32), z=graphs.noise(9, 2))
    np.savez("wide.npz", x=graphs.noise(9, 33))
    with pytest.raises(UsageError, match=cause):
        plan(f"--model {graphs.product('m.onnx')} {words}")

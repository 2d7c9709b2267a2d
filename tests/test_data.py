"""A user's data, as people really save it."""

import json
import random
import struct
import tracemalloc
from pathlib import Path

from veribench.benchmarks.samples.encoders import Unreadable, read_picture, read_sound
from veribench.benchmarks.task.usage import UPRIGHT_RGB
from veribench.core.common.errors import Unavailable, UsageError
from veribench.utils.datasets import archives
from veribench.utils.datasets.labels import match_labels
from veribench.utils.datasets.sampling import Index, open_source

import numpy as np
import pytest
from PIL import Image, ImageOps

import onnx_graphs
from helpers import plan
from labelled_data import drawn, save_table

ROWS = [('Good, really; "good"', "pos"), ("Très mauvais", "neg"), ("two\nlines", "pos"), ("=1+1", "neg")]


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
        lambda: written("a.json", json.dumps([{"text": a, "label": b} for a, b in ROWS], indent=2), "utf-16"),
        *(
            lambda header=header: save_table("a.csv", ROWS, header)
            for header in [("prompt", "labels"), ("text", "target"), ("Sentence", "Category"), ("text", "sentiment")]
        ),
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
        ("a.json", b'[{"text": "a"}, {"text": "b', "not a whole JSON array"),
        ("a.json", b'["a", "b"]', "item 1 of .* is not an object"),
        ("a.jsonl", b'{"text": "a", "labels": [1, 2]}', "is a list, and must be one value. .* --columns label="),
        ("a.csv", b'text,label\n"One,pos\nTwo,neg\nThree",pos\n', "line 2 of .* the lines between look like rows"),
        ("a.tsv", b'text\n"One\nTwo\nThree"\n', "line 2 of .* the lines between look like rows"),
        ("a.parquet", b"PAR1", "not a whole Parquet file"),
        ("a.npz", b"PK", "not a whole .npz file"),
        ("a.xlsx", b"PK", "not in a format that Veribench reads"),
        ("a.txt", b"\n\n", "no sample that can be used"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(name, content, cause):
    Path(name).write_bytes(content)
    with pytest.raises(UsageError, match=cause):
        drawn(name)


def test_a_quotation_that_spans_the_rows_of_a_tsv_is_text():
    rows = [("First.", "pos"), ('"He began,', "neg"), ("went on", "pos"), ('and ended."', "neg"), ("Last.", "pos")]
    assert contents(written("a.tsv", "text\tlabel\n" + "".join(f"{a}\t{b}\n" for a, b in rows))) == sorted(rows)
    code = [("def f():\n\treturn 1", "pos"), ("a\nb", "neg")]
    assert contents(save_table("b.tsv", [row[::-1] for row in code], ("label", "text"), delimiter="\t")) == sorted(code)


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
    for file in ("side.jpg", "deep.png"):  # a card's lines must read them as scoring does
        exec("\n".join(UPRIGHT_RGB), names := {"image": Image.open(file), "ImageOps": ImageOps})
        assert np.array_equal(names["image"], read_picture(file))


@pytest.mark.parametrize("dtype", [np.int32, np.float32])
def test_a_picture_with_no_set_white_is_refused(dtype):
    Image.fromarray(np.ones((2, 2), dtype)).save("wide.tif")
    with pytest.raises(Unavailable, match="32-bit pixels"):
        read_picture("wide.tif")


def test_odd_exif_data_does_not_spoil_an_image():
    """Its resolution is stored as text, which Pillow reads and cannot write again."""
    entries = struct.pack("<HHIHH", 0x0112, 3, 1, 6, 0) + struct.pack("<HHI4s", 0x011A, 2, 3, b"72")
    Image.new("RGB", (4, 2)).save("odd.jpg", exif=b"Exif\0\0II*\0\x08\0\0\0\x02\0" + entries + bytes(4))
    assert read_picture("odd.jpg").size == (2, 4)


def test_a_flac_stream_of_unknown_length_is_unreadable_like_any_other():
    import soundfile

    soundfile.write("clip.flac", np.sin(np.arange(16000) / 9), 16000)
    assert len(read_sound("clip.flac", 16000)) == 16000
    stream = bytearray(Path("clip.flac").read_bytes())
    stream[22:26] = bytes(4)  # the count of samples, in STREAMINFO
    Path("clip.flac").write_bytes(stream)
    with pytest.raises(Unreadable):
        read_sound("clip.flac", 16000)


def test_an_archive_in_column_order_reads_like_one_in_row_order(monkeypatch):
    monkeypatch.setattr(archives, "BLOCK_BYTES", 300_000)
    x, labels = np.random.default_rng(0).random((4001, 20, 25)), np.array([b"cat", "café".encode()] * 2001)[:4001]
    np.savez("rows.npz", x=x, label=labels)
    np.savez("columns.npz", x=np.asfortranarray(x), y=labels)
    wanted = drawn("rows.npz", 50)
    tracemalloc.start()
    assert drawn("columns.npz", 50, columns={"label": "y"})[1] == wanted[1]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (peak < x.nbytes / 5, {row.answer for row in wanted[1]}) == (True, {"cat", "café"})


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
    np.savez("a.npz", x=onnx_graphs.noise(9, 32))
    np.savez("two.npz", x=onnx_graphs.noise(9, 32), z=onnx_graphs.noise(9, 2))
    np.savez("wide.npz", x=onnx_graphs.noise(9, 33))
    with pytest.raises(UsageError, match=cause):
        plan(f"--model {onnx_graphs.product('m.onnx')} {words}")


@pytest.mark.parametrize(
    ("header", "line"), [("text\tlabel", "{}\t{}\t"), ("text\tlabel\tnote", "{}\t{}"), ("id\ttext\tlabel", "\t{}\t{}")]
)
@pytest.mark.parametrize("closes_in", [6, 15])
def test_no_shape_of_row_is_swallowed_by_a_quotation(header, line, closes_in):
    rows = [({5: '"Great film', closes_in: 'all in all"'}.get(n, f"review {n}"), str(n % 2)) for n in range(20)]
    assert contents(written("a.tsv", "\n".join([header, *(line.format(*row) for row in rows)]))) == sorted(rows)


@pytest.mark.parametrize("delimiter", ",\t")
@pytest.mark.parametrize(
    "text", ["a\tb\nc", "Hi John,\n\nThe film was great,\n\nAnna", "Up 1,200\nthen 3,400\nand so on"]
)
def test_a_quoted_text_whose_lines_have_the_shape_of_rows_is_one_text(text, delimiter):
    rows = [(text, "1"), *((f"review {n}", str(n % 2)) for n in range(9))]
    assert contents(save_table("a.csv", rows, delimiter=delimiter)) == sorted(rows)


def test_a_row_whose_label_is_the_name_of_a_column_is_no_header():
    rows = [(f"hello {n}", ("link", "text")[n % 2]) for n in range(6)]
    with pytest.raises(UsageError, match="it begins with 'message,kind'"):
        drawn(save_table("a.csv", rows, ("message", "kind")))
    with pytest.raises(UsageError, match="Did you mean message"):
        drawn("a.csv", columns={"text": "mesage"})


@pytest.mark.parametrize(("label", "columns"), [("label", None), ("kind", {"label": "kind"})])
def test_a_header_under_a_full_title_row_is_found_though_a_label_is_the_name_of_a_column(label, columns):
    rows = [(f"hello {n}", ("link", "text")[n % 2]) for n in range(6)]
    save_table("a.csv", [("text", label), *rows], ("Support messages", "March"))
    assert sorted((row.text, row.answer) for row in open_source("a.csv", columns).read()) == rows


def test_a_table_in_a_text_file_is_not_read_as_lines():
    assert contents(save_table("a.txt", ROWS)) == sorted(ROWS)
    with pytest.raises(UsageError, match="--columns text=NAME"):
        drawn(save_table("b.txt", ROWS, ("review", "label"), delimiter="\t"))


def test_a_json_array_as_python_writes_it_is_read_in_pieces():
    records = [
        {"id": 2**70 + n, "text": f"{n} ], {'x' * 999}", "label": "a", "score": float("nan")} for n in range(300)
    ]
    assert contents(written("a.json", json.dumps(records))) == sorted((each["text"], "a") for each in records)
    with pytest.raises(UsageError, match="more follows after item 300"):
        drawn(written("a.json", json.dumps(records) * 2))


def test_naming_one_column_does_not_silence_the_question_about_another():
    rows = [(f"claim number {n}", f"reply number {n}", n % 2) for n in range(9)]
    save_table("a.csv", rows, ("claim", "reply", "stars"))
    given = [
        {"text": "claim"},
        {"text": "claim", "text_pair": "reply"},
        {"text": "claim", "text_pair": "", "label": ""},
    ]
    assert [set(open_source("a.csv", each).doubts) for each in given] == [{"text_pair", "label"}, {"label"}, set()]


def test_of_several_columns_of_files_the_usual_one_is_read_or_none():
    import pandas

    files = [{"bytes": b"", "path": "a.png"}]
    pandas.DataFrame({"blurred": files, "image": files}).to_parquet("a.parquet")
    assert open_source("a.parquet").columns == {"file": "image"}
    pandas.DataFrame({"blurred": files, "sharp": files}).to_parquet("b.parquet")
    with pytest.raises(UsageError, match="several columns: blurred, sharp"):
        open_source("b.parquet")

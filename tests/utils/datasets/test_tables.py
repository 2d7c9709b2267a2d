"""Reading CSV, TSV, JSON and Parquet tables as people really save them."""

import json
from pathlib import Path

from veribench.core.common.errors import UsageError
from veribench.utils.datasets.sampling import open_source

import pytest

from labelled_data import drawn, save_table, save_text

ROWS = [('Good, really; "good"', "pos"), ("Très mauvais", "neg"), ("two\nlines", "pos"), ("=1+1", "neg")]


def contents(path):
    return sorted((row.text, row.answer) for row in drawn(path)[1])


def parquet(path):
    import pandas

    pandas.DataFrame(ROWS, columns=["text", "label"]).to_parquet(path)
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
        lambda: save_text("a.csv", "sep=;\r\n" + Path(save_table("b.csv", ROWS, delimiter=";")).read_bytes().decode()),
        lambda: save_text(
            "a.jsonl", "".join(json.dumps({"label": b, "text": a}) + "\r\n\r\n" for a, b in ROWS), "utf-8-sig"
        ),
        lambda: parquet("a.parquet"),
        lambda: save_text("a.json", json.dumps([{"text": a, "label": b} for a, b in ROWS], indent=2), "utf-16"),
        *(
            lambda header=header: save_table("a.csv", ROWS, header)
            for header in [("prompt", "labels"), ("text", "target"), ("Sentence", "Category"), ("text", "sentiment")]
        ),
    ],
)
def test_every_way_of_saving_a_table_gives_the_same_rows(save):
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


def test_quotation_marks_that_span_the_rows_of_a_tsv_are_text():
    rows = [("First.", "pos"), ('"He began,', "neg"), ("went on", "pos"), ('and ended."', "neg"), ("Last.", "pos")]
    assert contents(save_text("a.tsv", "text\tlabel\n" + "".join(f"{a}\t{b}\n" for a, b in rows))) == sorted(rows)
    code = [("def f():\n\treturn 1", "pos"), ("a\nb", "neg")]
    assert contents(save_table("b.tsv", [row[::-1] for row in code], ("label", "text"), delimiter="\t")) == sorted(code)


@pytest.mark.parametrize(
    ("header", "line"), [("text\tlabel", "{}\t{}\t"), ("text\tlabel\tnote", "{}\t{}"), ("id\ttext\tlabel", "\t{}\t{}")]
)
@pytest.mark.parametrize("closes_in", [6, 15])
def test_a_stray_quotation_mark_swallows_no_rows(header, line, closes_in):
    rows = [({5: '"Great film', closes_in: 'all in all"'}.get(n, f"review {n}"), str(n % 2)) for n in range(20)]
    assert contents(save_text("a.tsv", "\n".join([header, *(line.format(*row) for row in rows)]))) == sorted(rows)


@pytest.mark.parametrize("delimiter", ",\t")
@pytest.mark.parametrize(
    "text", ["a\tb\nc", "Hi John,\n\nThe film was great,\n\nAnna", "Up 1,200\nthen 3,400\nand so on"]
)
def test_a_quoted_text_whose_lines_look_like_rows_stays_one_text(text, delimiter):
    rows = [(text, "1"), *((f"review {n}", str(n % 2)) for n in range(9))]
    assert contents(save_table("a.csv", rows, delimiter=delimiter)) == sorted(rows)


def test_a_row_whose_label_is_a_column_name_is_not_the_header():
    rows = [(f"hello {n}", ("link", "text")[n % 2]) for n in range(6)]
    with pytest.raises(UsageError, match="it begins with 'message,kind'"):
        drawn(save_table("a.csv", rows, ("message", "kind")))
    with pytest.raises(UsageError, match="Did you mean message"):
        drawn("a.csv", columns={"text": "mesage"})


@pytest.mark.parametrize(("label", "columns"), [("label", None), ("kind", {"label": "kind"})])
def test_a_header_under_a_title_row_is_found_though_a_label_is_a_column_name(label, columns):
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
    assert contents(save_text("a.json", json.dumps(records))) == sorted((each["text"], "a") for each in records)
    with pytest.raises(UsageError, match="more follows after item 300"):
        drawn(save_text("a.json", json.dumps(records) * 2))


def test_naming_one_column_does_not_silence_the_question_about_another():
    rows = [(f"claim number {n}", f"reply number {n}", n % 2) for n in range(9)]
    save_table("a.csv", rows, ("claim", "reply", "stars"))
    given = [
        {"text": "claim"},
        {"text": "claim", "text_pair": "reply"},
        {"text": "claim", "text_pair": "", "label": ""},
    ]
    assert [set(open_source("a.csv", each).column_warnings) for each in given] == [
        {"text_pair", "label"},
        {"label"},
        set(),
    ]


def test_among_several_file_columns_only_the_usual_name_is_chosen():
    import pandas

    files = [{"bytes": b"", "path": "a.png"}]
    pandas.DataFrame({"blurred": files, "image": files}).to_parquet("a.parquet")
    assert open_source("a.parquet").columns == {"file": "image"}
    pandas.DataFrame({"blurred": files, "sharp": files}).to_parquet("b.parquet")
    with pytest.raises(UsageError, match="several columns: blurred, sharp"):
        open_source("b.parquet")

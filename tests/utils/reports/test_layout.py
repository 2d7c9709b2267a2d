"""How tables are fitted to a width, and charts to their values."""

import io

from veribench.utils.reports.chart_layout import lay_out_bar, lay_out_scatter
from veribench.utils.reports.document import Chart, Charts, Mark, Table
from veribench.utils.reports.html_page import blocks_as_html
from veribench.utils.reports.table_layout import lay_out_table
from veribench.utils.reports.terminal import make_console, print_table
from veribench.utils.reports.vega import vega_lite

import pytest
from rich.console import Console

FIGURES = ["Median ms", "Speed-up", "Accuracy %", "Loss (95%)", "Host MB", "Weights MB", "Compile s"]
WIDE = Table(
    "ranked",
    ["Rank", "Model", "Framework", "Precision", "Device", *FIGURES, "Quality"],
    [
        [
            "1",
            "some-organisation/a-long-model-name-v2",
            "openvino",
            "int8 (72% of multiply-adds)",
            "cpu",
            "1,011",
            "4.27x",
            "87.75",
            "0.15 (-0.35 to 0.63)",
            "1,234",
            "2,345",
            "11.5",
            "undecided",
        ],
        [
            "2",
            "some-organisation/a-long-model-name-v2",
            "pytorch",
            "fp32",
            "cpu",
            "4,317",
            "1.00x",
            "87.90",
            "",
            "3,456",
            "4,567",
            "12.5",
            "reference",
        ],
    ],
    {"Rank", *FIGURES},
)


@pytest.mark.parametrize("width", [60, 80, 100, 120, 200])
def test_a_table_fits_the_terminal_with_every_figure_whole(width):
    console = Console(width=width, file=io.StringIO())
    print_table(console, WIDE)
    text = console.file.getvalue()
    assert max(map(len, text.splitlines())) <= width
    assert [cell for row in WIDE.rows for cell in row[5:] if cell not in text] == []
    assert text.count("a-long-model-name-v2") == 1


def test_what_the_rows_share_is_in_the_heading_and_the_deciding_columns_come_first():
    layout = lay_out_table(WIDE, 80)
    first, *others = (part.table.header for part in layout.parts)
    assert layout.shared == "Model: some-organisation/a-long-model-name-v2; Device: cpu"
    assert {"Rank", "Speed-up", "Loss (95%)", "Quality"} <= set(first)
    assert others and all(header[0] == "Framework" for header in others)


def test_a_pipe_has_a_width_too(monkeypatch):
    monkeypatch.delenv("COLUMNS", raising=False)
    default = make_console().width
    monkeypatch.setenv("COLUMNS", "90")
    assert (default <= 120, make_console().width) == (True, 90)


def test_one_wide_interval_is_clipped_and_marked_and_does_not_shrink_the_bars():
    chart = Chart("bars", "Speed", "samples/s", [Mark("a", "wild", 80, (0.5, 12_000)), Mark("a", "calm", 40, (39, 41))])
    wild, calm = (lay_out_bar(mark, chart) for mark in chart.marks)
    assert (wild.ends, wild.is_clipped, calm.ends, calm.is_clipped) == ((0, 80), (False, True), (0, 40), (False, False))
    html = blocks_as_html([Charts("", [chart])])
    assert (html.count("clipped-high"), "(0.500 to 12,000)" in html) == (1, True)
    rows = vega_lite(chart)["data"]["values"]
    assert [(row["high"], row["high clipped"]) for row in rows] == [(100, True), (41, False)]


def test_a_wide_interval_of_a_point_is_clipped_too():
    chart = Chart("points", "Loss", "points", [Mark("a", 10, 0.5, (0, 900)), Mark("b", 20, 2, (1.5, 2.5))], limit=1)
    drawn = lay_out_scatter(chart)
    assert ([point.is_clipped[1] for point in drawn.points], float(drawn.y_ticks[-1][1]) < 10) == ([True, False], True)
    assert max(row["high"] for row in vega_lite(chart)["data"]["values"]) == 4

"""A run's charts as image files, and its raw samples as CSV."""

import csv
import importlib.util
import io
import re
from collections.abc import Iterator
from pathlib import Path

from veribench.core.common.errors import UsageError
from veribench.core.common.files import write_atomically
from veribench.core.schema import Run
from veribench.utils.reports.text import spreadsheet


def is_installed() -> bool:
    return importlib.util.find_spec("vl_convert") is not None


def check_installed() -> None:
    if not is_installed():
        raise UsageError("--plots needs vl-convert. Run `pip install vl-convert-python`.")


def write_plots(run: Run, run_file: Path, kind: str) -> Path:
    from veribench.utils.reports import charts, vega

    import vl_convert

    folder = run_file.parent / "plots" / run_file.stem.removeprefix("run_")
    folder.mkdir(parents=True, exist_ok=True)
    drawn = charts.charts_by_model(
        run.results, lambda results: charts.model_charts(results) + charts.trade_off_charts(results)
    )
    for number, (model, found) in enumerate(drawn.items(), 1):
        for chart in found:
            spec = vega.vega_lite(chart) | {"width": 480}
            spec["title"] = {"text": spec["title"], "subtitle": model}
            image = vl_convert.vegalite_to_png(spec, scale=2) if kind == "png" else vl_convert.vegalite_to_svg(spec)
            name = re.sub(r"[^a-z0-9]+", "-", f"{number} {model.partition(': ')[0][-60:]} {chart.title}".lower())
            write_atomically(folder / f"{name}.{kind}", image)
    text = io.StringIO()
    csv.writer(text).writerows(map(spreadsheet, row) for row in _samples(run))
    write_atomically(folder / "samples.csv", text.getvalue())
    return folder


def _samples(run: Run) -> Iterator[list[object]]:
    yield ["id", "status", "round", "series", "sample", "ms"]
    for result in run.results:
        for number, round_ in enumerate(result.rounds, 1):
            series = {"warmup": round_.warmup_ms, "timed": round_.samples_ms}
            for name, samples in (
                series | {name: each.samples_ms for name, each in (round_.series or {}).items()}
            ).items():
                yield from ([result.id, result.status, number, name, i, ms] for i, ms in enumerate(samples or [], 1))

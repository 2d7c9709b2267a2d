"""Write the files that --plots asks for: a run's charts as images, and its raw samples as CSV."""

import csv
import importlib.util
import io
import re
from collections.abc import Iterator
from pathlib import Path

from veribench.core.common.errors import UsageError
from veribench.core.common.files import write_atomically
from veribench.core.schema import Run
from veribench.utils.reports.text import escape_formula


def is_installed() -> bool:
    """Return whether vl-convert, which renders the images, is installed."""
    return importlib.util.find_spec("vl_convert") is not None


def check_installed() -> None:
    """Raise UsageError if vl-convert is not installed."""
    if not is_installed():
        raise UsageError("--plots needs vl-convert. Run `pip install vl-convert-python`.")


def write_plots(run: Run, run_file: Path, image_format: str) -> Path:
    """Write the run's charts and samples.csv under plots/ beside `run_file`, and return their folder.

    `image_format` is png or svg.
    """
    from veribench.utils.reports import charts, limits, vega

    import vl_convert

    folder = run_file.parent / "plots" / run_file.stem.removeprefix("run_")
    folder.mkdir(parents=True, exist_ok=True)
    by_model = charts.charts_by_model(
        run.results,
        lambda results: (
            charts.model_charts(results) + charts.trade_off_charts(results) + limits.roofline_charts(results)
        ),
    )
    for number, (model, model_charts) in enumerate(by_model.items(), 1):
        for chart in model_charts:
            spec = vega.vega_lite(chart) | ({} if chart.panels else {"width": 480})
            spec["title"] = {"text": spec["title"], "subtitle": model}
            image = (
                vl_convert.vegalite_to_png(spec, scale=2) if image_format == "png" else vl_convert.vegalite_to_svg(spec)
            )
            name = re.sub(r"[^a-z0-9]+", "-", f"{number} {model.partition(': ')[0][-60:]} {chart.title}".lower())
            write_atomically(folder / f"{name}.{image_format}", image)
    text = io.StringIO()
    csv.writer(text).writerows(map(escape_formula, row) for row in _sample_rows(run))
    write_atomically(folder / "samples.csv", text.getvalue())
    return folder


def _sample_rows(run: Run) -> Iterator[list[object]]:
    """Yield the rows of samples.csv: a header, and then a row for each warm-up and timed sample."""
    yield ["id", "status", "round", "series", "sample", "ms"]
    for result in run.results:
        for number, round_ in enumerate(result.rounds, 1):
            series = {"warmup": round_.warmup_ms, "timed": round_.samples_ms}
            series |= {name: extra.samples_ms for name, extra in (round_.series or {}).items()}
            for name, samples in series.items():
                yield from ([result.id, result.status, number, name, i, ms] for i, ms in enumerate(samples or [], 1))

"""The table and the charts that compare a language model's files and settings."""

import re

from veribench.core.analysis.metrics.definitions import figure_for, headline_for
from veribench.core.analysis.ranking.rankings import rankings
from veribench.core.schema import Ran, Round, Series, Spec
from veribench.core.schema.cell_id import cell_id
from veribench.core.schema.quality import Quality
from veribench.utils.reports.chart_layout import lay_out_bar
from veribench.utils.reports.charts import charts_by_model, model_charts
from veribench.utils.reports.html_page import as_html
from veribench.utils.reports.ranking_tables import ranking_table
from veribench.utils.reports.run_report import run_report
from veribench.utils.reports.vega import vega_lite

import pytest

from made_up_runs import verdict_on
from simulate import result, run


def generation(kv_cache, step_ms, prompt=512, window=512, model="m.gguf", **metrics):
    """Return a result whose prefill takes a second, so that whole requests differ less than decoding does."""
    names = {"framework": "llamacpp", "use_case": "text_generation", "model": model, "precision": "native"}
    spec = Spec(**names, device="auto", batch_size=1, kv_cache=kv_cache, params={"prompt_tokens": prompt})
    rounds = [
        Round(
            samples_ms=[1000 + 100 * step_ms * factor],
            series={"decode_step": Series(samples_ms=[step_ms * factor]), "ttft": Series(samples_ms=[1000])},
        )
        for factor in (1 / 1.01, 1, 1.01)
    ]
    speeds = {"decode_tokens_per_sec": 1000 / step_ms, "prefill_tokens_per_sec": prompt}
    verdict = "reference" if kv_cache == "f16" else "kept"
    scored = {"measure": "perplexity", "samples": 9, "data_digest": "d", "window_tokens": window}
    return result(
        cell_id(spec),
        [],
        spec=spec,
        rounds=rounds,
        headline=headline_for("decode_tokens_per_sec"),
        figures={name: figure_for(name, prompt if "prefill" in name else 1) for name in speeds},
        metrics=speeds | {"prompt_tokens": prompt, "server_memory_gb": 0.3, "perplexity": 20} | metrics,
        ran=Ran(precision="q8_0", kv_cache=kv_cache, flash_attention="on", micro_batch=512),
        quality=Quality(verdict=verdict, limit=1, reference="m.gguf", **scored),
        **spec.axes(),
    )


CELLS = [generation("f16", 30), generation("q4_0", 10, kl_divergence=0.02, agreement_percent=91)]


def test_the_speed_up_is_the_ratio_of_the_figures_beside_it():
    table = ranking_table(*rankings(CELLS))
    columns = dict(zip(table.header, zip(*table.rows, strict=True), strict=True))
    assert table.title == "m.gguf: ranked by median decode speed, after 512 prompt tokens"
    assert (columns["decode tokens/s"], columns["Speed-up"]) == (("100", "33.3"), ("3.00x", "1.00x"))
    assert (columns["KV cache"], columns["KL"], columns["Server MB"]) == (("q4_0", "f16"), ("0.0200", ""), ("300",) * 2)
    assert ({"prefill tokens/s", "Agreement %"} <= columns.keys(), "Median ms" in columns) == (True, False)


def test_one_chart_has_speed_memory_and_quality():
    chart = model_charts(CELLS)[0]
    values = {panel.title: [mark.value for mark in panel.marks] for panel in chart.panels}
    assert values == {
        "Decode": pytest.approx([100, 100 / 3]),
        "Prefill": pytest.approx([512, 512]),
        "Host memory": pytest.approx([300, 300]),
        "KL divergence": [0.02],
    }
    page = as_html(run_report(run(*CELLS), with_charts=True))
    assert (len(vega_lite(chart)["hconcat"]), page.count("Decode, tokens/s"), page.count("KL divergence, ")) == (
        4,
        2,
        2,
    )


def test_two_files_of_one_run_share_a_chart_and_are_compared_in_the_answer():
    stored = run(generation("f16", 200, model="big.gguf"), generation("f16", 62.5, model="small.gguf"))
    for each in stored.results:
        each.quality = None
    page = as_html(run_report(stored, with_charts=True))
    assert re.search("small.gguf .* decodes 3.20x as fast as llamacpp big.gguf", page)
    (charts,) = charts_by_model(stored.results, model_charts).values()
    decode = charts[0].panels[0]
    assert [(mark.position.split()[1], round(mark.value)) for mark in decode.marks] == [
        ("small.gguf", 16),
        ("big.gguf", 5),
    ]
    longer, shorter = (lay_out_bar(mark, decode).ends[1] for mark in decode.marks)
    assert longer / shorter == pytest.approx(3.2, rel=0.01)


def test_decode_speed_is_plotted_against_the_length_of_the_prompt():
    chart = model_charts([*CELLS, generation("f16", 50, prompt=2048), generation("q4_0", 20, prompt=2048)])[0]
    points = sorted((mark.position, "q4_0" in mark.group, round(mark.value)) for mark in chart.marks)
    assert points == [(512, False, 33), (512, True, 100), (2048, False, 20), (2048, True, 50)]


def test_the_gate_compares_perplexities_only_from_windows_of_one_length():
    def verdict(old_window, new_window):
        return verdict_on(
            generation("f16", 30, window=old_window), generation("f16", 30, window=new_window, perplexity=30)
        )

    assert [verdict(old, 512).verdict for old in (512, 128, None)] == ["quality_lost", *["not_comparable"] * 2]

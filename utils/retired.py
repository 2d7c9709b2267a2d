"""Released names that Veribench itself no longer uses. Programs reach them through core/old_names.py."""

import re
from collections.abc import Iterable, Sequence
from typing import Annotated

from veribench.core import upgrade
from veribench.core.analysis.definitions import METRICS
from veribench.core.analysis.ranking import rankings
from veribench.core.axes import Positive
from veribench.core.duel import Duel
from veribench.core.schema import Result, Run, Spec
from veribench.utils.catalog.file_kinds import file_endings
from veribench.utils.options.request import _split
from veribench.utils.reports.answer import Section, profiles, ranking_table
from veribench.utils.reports.conclusion import verdict
from veribench.utils.reports.tables import label_of_model, result_tables

from pydantic import BeforeValidator

Counts = Annotated[list[Positive], BeforeValidator(_split, list[Positive] | Positive | str)]
FILE_ENDINGS = (*file_endings(), ".yaml")
FLOORS = {
    "parity_relative_error": METRICS["parity_relative_error"].floor,
    "_memory_gb": METRICS["server_memory_gb"].floor,
}
HIGHER_IS_BETTER = re.compile(r"throughput|_per_s(ec)?\b|gflops|cosine|accuracy")
LOWER_IS_BETTER = re.compile(r"(_ms|_s|_gb|_w|_percent)$|error|loss|perplexity|joules_per|seconds_per|parameters")
PRUNING = ("pruned", "pruned_structured")
SAMPLES_NEEDED = {name: METRICS[name].samples_needed for name in ("latency_p95_ms", "latency_p99_ms")}


def model_label(cell_id: str, model: str, spec: Spec) -> str:
    return label_of_model(model, upgrade.ordinal(cell_id), spec)


def footnote(results: Iterable[Result]) -> str | None:
    return next((note for table in result_tables(results) for note in table.notes), None)


def ranking_sections(
    results: Sequence[Result], limit: float | None = None, duels: Sequence[Duel] = ()
) -> list[Section]:
    return [(ranking_table(each, duels), verdict(each, limit)) for each in rankings(results, limit, duels=duels)]


def sections(run: Run) -> list[Section]:
    return ranking_sections(run.results, run.config.get("max_latency_ms"), run.duels) + profiles(run.results)

"""Released names that Veribench itself no longer uses. Programs reach them through core/old_names.py."""

import re
from typing import Annotated

from veribench.core import upgrade
from veribench.core.analysis.definitions import METRICS
from veribench.core.axes import Positive
from veribench.core.schema import Spec
from veribench.utils.catalog.file_kinds import file_endings
from veribench.utils.options.request import _split
from veribench.utils.reports.tables import label_of_model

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

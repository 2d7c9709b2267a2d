"""The VitisAI provider. ONNX Runtime sees one fused node, so only VitisAI's report says how much the NPU took."""

import json
import os
from pathlib import Path

from veribench.benchmarks.onnx.files import onnx_files
from veribench.core.common.cache import cache_dir, content_digest

PROVIDER = "VitisAIExecutionProvider"
REPORT_FILE = "vitisai_ep_report.json"


def options_for(model: str) -> dict[str, str]:
    """Return the provider's options for a model, and ask it for its report.

    Its cache goes stale unless the key follows the model's content, and it writes the report only to a cache on disk.
    """
    os.environ["XLNX_ONNX_EP_REPORT_FILE"] = REPORT_FILE
    key = content_digest(onnx_files(Path(model)))
    return {"cache_dir": str(cache_dir() / "vitisai"), "cache_key": key, "enable_cache_file_io_in_mem": "0"}


def nodes_by_device(options: dict[str, str]) -> dict[str, float] | None:
    """Return how many nodes ran on the NPU and on the CPU, or None if there is no readable report."""
    try:
        rows = json.loads((Path(options["cache_dir"]) / options["cache_key"] / REPORT_FILE).read_bytes())["deviceStat"]
    except (OSError, ValueError, KeyError):
        return None
    counts = {row["name"]: row["nodeNum"] for row in rows}
    return {
        "vitisai": sum(counts.get(name, 0) for name in ("NPU", "IPU", "DPU")),
        "cpu": sum(counts.get(name, 0) for name in ("CPU", "VITIS_EP_CPU")),
    }

"""Reading a ComfyUI workflow file."""

import json
from pathlib import Path
from typing import Any

from veribench.core.errors import UsageError
from veribench.core.files import read_text

MAX_BYTES = 100_000_000

Workflow = dict[str, dict[str, Any]]


def read_workflow(path: Path) -> Workflow:
    try:
        found = json.loads(read_text(path, MAX_BYTES))
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not valid JSON: {error}.") from error
    if isinstance(found, dict) and isinstance(found.get("nodes"), list):
        raise UsageError(
            f"{path} is in the editor's format. Open it in ComfyUI, choose Export (API) in the File or "
            "Workflow menu, and name that file."
        )
    if isinstance(found, dict) and isinstance(found.get("prompt"), dict):  # the body of a request
        found = found["prompt"]
    nodes = list(found.values()) if isinstance(found, dict) else []
    if not nodes or not all(
        isinstance(n, dict) and "class_type" in n and isinstance(n.get("inputs"), dict) for n in nodes
    ):
        raise UsageError(f"{path} is not a ComfyUI workflow in API format, where each node has class_type and inputs.")
    return {name: {"class_type": node["class_type"], "inputs": node["inputs"]} for name, node in found.items()}

"""Command lines that measure a cell again."""

import json
import sys
from pathlib import Path

from veribench.core.analysis.verdicts import CellVerdict
from veribench.core.schema import Result, Spec
from veribench.utils.words import join

_FLAGS = {
    "min_time_s": "--min-time",
    "timeout_s": "--timeout",
    "parity_bound": "--parity-bound",
    **{name: f"--{name}" for name in ("weights", "threads", "provider", "warmup", "iterations")},
    **{name: f"--{name}" for name in ("isolation", "python")},
}


def program(name: str) -> str:
    """How to call benchmark or compare, in the way that this process was itself called."""
    if Path(sys.argv[0]).name.startswith("veribench"):
        return {"benchmark": "veribench", "compare": "veribench-compare"}[name]
    return f"python {name}.py"


def flags_of(result: Result) -> list[str]:
    spec, defaults = result.spec, Spec()
    words = ["--script", spec.script] if spec.script else []
    if spec.source or not spec.script:
        words += ["--model", spec.source or result.model]
    if not spec.script:
        words += ["--framework", result.framework, "--use-case", result.use_case]
    words += ["--mode", "training"] * (result.mode == "training")
    words += ["--precision", result.precision] * (result.precision != "native")
    words += ["--device", result.device] * (result.device.partition(":")[0] in ("cpu", "cuda", "mps"))
    words += ["--batch_size", str(result.batch_size)] * (result.batch_size is not None)
    for name, flag in _FLAGS.items():
        if (value := getattr(spec, name)) != getattr(defaults, name):
            words += [flag, f"{value:g}" if isinstance(value, float) else str(value)]
    words += ["--power"] * spec.power + ["--trust-code"] * spec.trust_code
    if spec.server:
        words += ["--comfyui" if result.framework == "comfyui" else "--llama-server", spec.server]
    words += ["--variant", spec.variant_source or spec.variant] * (spec.variant != "eager")
    settings = spec.model_dump(mode="json", include={"inputs", "kwargs", "rates"}, exclude_defaults=True)
    if spec.runtime:
        settings["runtime_options"] = {spec.options_name or "given": spec.runtime.to_dict()}
    words += [word for name, value in settings.items() for word in ("--set", f"{name}={json.dumps(value)}")]
    params = [word for name, value in spec.params.items() for word in [f"--{name}", str(value)][: 2 - (value is True)]]
    return words + ["--script-args", join(params + spec.script_args)] * bool(params or spec.script_args)


def settling_command(cell: CellVerdict, before: Result, after: Result, threshold: float) -> str:
    """Live pairs where the flags tell the two sides apart, or rounds cannot do it. Else more rounds."""
    old, new = flags_of(before), flags_of(after)
    if old == new and cell.rounds_to_settle:
        return f"{program('benchmark')} {join(new)} --rounds {cell.rounds_to_settle}  # on each version, then compare"
    sides = ["--baseline", join(old), "--candidate", join(new), "--threshold", f"{threshold:g}"]
    advice = "  # add --python OLD_ENV, or the old file, to the baseline" * (old == new)
    return f"{program('compare')} {join(sides)}{advice}"

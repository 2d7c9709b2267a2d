"""What each precision label means."""

from collections.abc import Mapping
from typing import NamedTuple

from veribench.core.common.notices import WarningKind


class Precision(NamedTuple):
    storage: str  # the type of weights and inputs
    compute: str  # the type that should do the multiply-adds
    parity_bound: float

    @property
    def autocast(self) -> bool:
        return self.storage == "fp32" and self.compute in ("fp16", "bf16")


PRECISIONS = {
    "fp32": Precision("fp32", "fp32", 0.001),
    "tf32": Precision("fp32", "tf32", 0.02),
    "fp16": Precision("fp16", "fp16", 0.02),
    "bf16": Precision("bf16", "bf16", 0.1),
    "mixed": Precision("fp32", "fp16", 0.02),
    "mixed_bf16": Precision("fp32", "bf16", 0.1),
    "int8": Precision("fp32", "int8", 0.25),
    "int8_dynamic": Precision("fp32", "int8", 0.25),
}


def meaning(label: str, mode: str = "inference") -> Precision:
    """In training, half precision means fp32 weights under autocast."""
    precision = PRECISIONS["fp32" if label == "native" else label]
    return precision._replace(storage="fp32") if mode == "training" else precision


def shares(counts: Mapping[str, float]) -> dict[str, float] | None:
    """Counts as fractions of their sum, largest first."""
    total = sum(counts.values())
    ranked = sorted(counts.items(), key=lambda item: -item[1])
    return {name: float(f"{count / total:.6g}") for name, count in ranked if count} or None


def label_that_ran(requested: str, mode: str, by_type: dict[str, float]) -> tuple[str, str | None]:
    """The honest label for work split `by_type`, and a warning if it is not the one requested."""
    most = max(by_type, key=lambda name: by_type[name])
    if requested not in PRECISIONS:
        return most, None
    wanted = meaning(requested, mode)
    share = by_type.get(wanted.compute, 0.0)
    if share < 0.5:
        return most, WarningKind.OTHER_PRECISION.message(
            f"asked for {requested}, but {wanted.compute} did {share * 100:.2g}% of the "
            f"multiply-adds; this is a figure for {most}"
        )
    return (f"amp_{wanted.compute}" if mode == "training" and wanted.autocast else requested), None

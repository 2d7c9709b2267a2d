"""The outcomes of a runtime's trial for --doctor, and of an export. Neither is stored in a run file."""

from typing import Literal

from veribench.core.schema.base_models import BaseSchema


class Diagnosis(BaseSchema):
    """What --doctor found out about one runtime on one device."""

    runtime: str
    device: str | None = None
    # "limited" means that it computes, but one way of running fails.
    # "untried" means that it is installed, but there was nothing to try it with.
    state: Literal["computes", "limited", "untried", "fails", "absent"]
    detail: str | None = None
    remedy: str | None = None


class TrialNotPossible(Exception):
    """Raised by a trial for --doctor that shows neither that the device works nor that it fails."""


class ExportReport(BaseSchema):
    """What a worker reports after exporting a model: how to run the files, and how they were checked."""

    lines: list[str] = []  # example code that runs the exported files, or rebuilds a model that has none
    language: Literal["python", "sh"] = "python"
    axes: str | None = None  # which input axes are dynamic, in words
    fixed: list[str] = []  # which of "batch" and "sequence" could not be made dynamic
    checked: list[str] = []  # the checks that the export passed, in words
    notes: list[str] = []
    exported_ms: float | None = None  # one call of the exported model
    benchmarked_ms: float | None = None  # one call of the benchmarked model, timed in turn with the exported one

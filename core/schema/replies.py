"""A worker's account of what it wrote for shipping, and of how it checked that."""

from typing import Literal

from veribench.core.schema.base_models import Model

# MERGED: What --doctor finds of one runtime on one device.


class Diagnosis(Model):
    runtime: str
    device: str | None = None
    # `limited`: it computes, but one way of running does not. `untried`: it is there, and there was nothing to run.
    state: Literal["computes", "limited", "untried", "fails", "absent"]
    detail: str | None = None
    remedy: str | None = None


class Untried(Exception):
    """Raised by a trial that showed nothing either way."""


class Shipment(Model):
    lines: list[str] = []  # that run the files, or rebuild a model that has none
    language: Literal["python", "sh"] = "python"
    axes: str | None = None  # which are open, in words
    fixed: list[str] = []  # of batch and sequence, those that are not
    checked: list[str] = []
    notes: list[str] = []
    shipped_ms: float | None = None
    timed_ms: float | None = None  # of the model as it was timed, in turn with the shipped one

"""A worker's account of what it wrote for shipping, and of how it checked that."""

from typing import Literal

from veribench.core.records import Model


class Shipment(Model):
    lines: list[str] = []  # that run the files, or rebuild a model that has none
    language: Literal["python", "sh"] = "python"
    axes: str | None = None  # which are open, in words
    fixed: list[str] = []  # of batch and sequence, those that are not
    checked: list[str] = []
    notes: list[str] = []
    shipped_ms: float | None = None
    timed_ms: float | None = None  # of the model as it was timed, in turn with the shipped one

"""What --doctor finds of one runtime on one device."""

from typing import Literal

from veribench.core.records import Model


class Diagnosis(Model):
    runtime: str
    device: str | None = None
    # `limited`: it computes, but one way of running does not. `untried`: it is there, and there was nothing to run.
    state: Literal["computes", "limited", "untried", "fails", "absent"]
    detail: str | None = None
    remedy: str | None = None


class Untried(Exception):
    """Raised by a trial that showed nothing either way."""

"""What is stored of the live pairs between two contenders for a lead."""

from typing import Literal

from veribench.core.schema.base_models import Model

Outcome = Literal["faster", "slower", "tie", "too_close"]


class Duel(Model):
    """The outcome, the speed-up and its interval are the first cell's, against the second."""

    first: str
    second: str
    metric: str
    outcome: Outcome = "too_close"
    speed_up: float | None = None
    interval: tuple[float, float] | None = None
    log_ratios: list[float] = []  # one for each pair
    looks: int = 0  # at the outcome, each of which has spent some of the 5% chance of a false winner

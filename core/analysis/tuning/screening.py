"""Decides from the search's own samples whether a lossy candidate is worth a verdict on the held-out ones.

Nothing here can make a verdict `kept`, so looking several times cannot raise the chance of a false one.
"""

from statistics import NormalDist
from typing import Literal

from veribench.core.analysis.quality.assessment import describe_quality
from veribench.core.analysis.quality.losses import Z_95
from veribench.core.common.formatting import plural_of
from veribench.core.schema.quality import Quality
from veribench.core.schema.tuning import Screening

# `doubtful` is within the limit or near it, but the held-out samples would probably be too few to show that.
Outlook = Literal["promising", "doubtful", "lost", "unjudged"]
BENEFIT_OF_THE_DOUBT = 1 / 3  # the share of the way from a loss to the lower end of its interval


def outlook(screening: Screening, looks: int, final_ratio: float, is_last_chance: bool) -> Outlook:
    """Return what one of a candidate's `looks` shows. The verdict will have `final_ratio` times as many samples.

    While another candidate could still get a verdict after this one, an uncertain loss is taken at a lower value.
    """
    quality = screening.quality
    if quality and _has_clearly_lost(quality, looks):
        return "lost"
    if screening.failure or (quality and quality.why_undecided and quality.verdict == "undecided"):
        return "unjudged"
    if not quality or quality.verdict in ("kept", "reference"):
        return "promising"
    if quality.loss is None or not quality.interval or quality.loss >= quality.limit or not quality.samples_needed:
        return "doubtful"
    hoped = quality.loss - (0 if is_last_chance else BENEFIT_OF_THE_DOUBT * (quality.loss - quality.interval[0]))
    needed = quality.samples_needed * ((quality.limit - quality.loss) / (quality.limit - hoped)) ** 2
    return "promising" if needed <= final_ratio * (quality.independent_samples or quality.samples) else "doubtful"


def _has_clearly_lost(quality: Quality, looks: int) -> bool:
    """Return whether the loss is past the limit, by an interval that is widened so that all looks share its error."""
    if quality.verdict != "lost" or quality.loss is None or not quality.interval:
        return False
    widening = NormalDist().inv_cdf(1 - 0.025 / looks) / Z_95
    return quality.loss - widening * (quality.loss - quality.interval[0]) > quality.limit


def describe_screening(screening: Screening, found: Outlook) -> str:
    """Return why a candidate with that outlook was dropped."""
    quality = screening.quality
    if not quality or found == "unjudged":
        return screening.failure or (quality and quality.why_undecided) or ""
    if quality.samples_needed and (quality.loss or 0) < quality.limit:
        needed = f"{quality.samples_needed:,} independent held-out {plural_of(quality.unit)}"
        return f"{describe_quality(quality)}. Proving it within the limit would take about {needed}"
    return describe_quality(quality)

"""Estimates the quality that a model loses against its reference, with a 95% confidence interval paired by sample."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from veribench.core.schema.quality import QualityVerdict

Z_95 = 1.959964
MAX_SAMPLES = 10_000_000
# A few samples may all miss a rare, complete failure. Adding this many such rows makes a mean's interval as
# conservative as Wilson's.
UNSEEN_ROWS = 1.5

Interval = tuple[float, float]


@dataclass(frozen=True)
class Loss:
    """A loss of quality in points, with its confidence interval."""

    points: float
    samples: int
    interval_at: Callable[[float], Interval]  # the interval if that many samples had given the same results

    @property
    def interval(self) -> Interval:
        """Return the 95% confidence interval for the samples that were scored."""
        return self.interval_at(self.samples)

    def verdict(self, limit: float, samples: int | None = None) -> QualityVerdict:
        """Return `kept` if the whole interval is within the limit, `lost` if it is all beyond, or else `undecided`."""
        low, high = self.interval_at(samples or self.samples)
        return "kept" if high <= limit else "lost" if low > limit else "undecided"

    def with_evidence_of(self, other: "Loss") -> "Loss":
        """Return this loss with the sample count of `other`, and an interval that also covers the other's."""

        def interval_at(count: float) -> Interval:
            lows, highs = zip(self.interval_at(count), other.interval_at(count), strict=True)
            return min(lows), max(highs)

        return Loss(self.points, other.samples, interval_at)

    def samples_needed(self, limit: float) -> int | None:
        """Return how many samples would decide the verdict, to two digits. None means the loss is on the limit."""
        samples = self.samples
        while samples <= MAX_SAMPLES:
            step = 10 ** max(0, len(str(samples)) - 2)
            samples += step - samples % step
            if self.verdict(limit, samples) != "undecided":
                return samples
        return None


def wilson_interval(share: float, samples: float) -> Interval:
    """Return the 95% Wilson score interval of a proportion."""
    half_width = Z_95 * math.sqrt(share * (1 - share) / samples + (Z_95 / samples / 2) ** 2)
    centre, shrink = share + Z_95**2 / samples / 2, 1 + Z_95**2 / samples
    return max(0, (centre - half_width) / shrink), min(1, (centre + half_width) / shrink)


def share_lost(lost: int, samples: int) -> Loss:
    """Return the percentage of samples that were lost, with its Wilson interval."""

    def interval_at(count: float) -> Interval:
        low, high = wilson_interval(lost / samples, count)
        return 100 * low, 100 * high

    return Loss(100 * lost / samples, samples, interval_at)


def net_share_lost(to_wrong: int, to_right: int, samples: int) -> Loss:
    """Return the net percentage of samples that turned wrong, with Tango's score interval for paired proportions."""
    worse, better = to_wrong / samples, to_right / samples

    def bound(count: float, outside: float) -> float:
        """Return the end of the interval that lies towards `outside`, found by bisection."""
        inside = worse - better
        for _ in range(50):
            guess = (inside + outside) / 2
            if count * (worse - better - guess) ** 2 > Z_95**2 * _paired_variance(worse, better, guess):
                outside = guess
            else:
                inside = guess
        return 100 * outside

    return Loss(100 * (worse - better), samples, lambda count: (bound(count, -1), bound(count, 1)))


def _paired_variance(worse: float, better: float, difference: float) -> float:
    """Return the variance of one pair, at the most likely proportions that have this difference."""
    linear = difference * (2 - worse + better) - worse - better
    likeliest_better = (math.sqrt(max(0, linear**2 + 8 * better * difference * (1 - difference))) - linear) / 4
    return 2 * likeliest_better + difference * (1 - difference)


def mean_loss(points: Sequence[float], weights: Sequence[float] | None = None, unseen: float = 100) -> Loss:
    """Return the mean of the samples' losses with a t interval. `weights` may hold each sample's words or boxes.

    The interval allows for rare failures that no sample showed. `unseen` is what a sample that fails completely loses.
    """
    samples, total = len(points), sum(weights) if weights else len(points)
    shares = [weight * samples / total for weight in weights] if weights else [1.0] * samples
    mean = math.fsum(share * loss for share, loss in zip(shares, points, strict=True)) / samples
    squares, slope, weight_squares = (
        math.fsum(share**2 * (loss - mean) ** power for share, loss in zip(shares, points, strict=True)) / samples
        for power in (2, 1, 0)
    )
    return _widened_t_loss(
        mean, samples, (squares, slope, weight_squares), unseen, 0 if min(points) >= 0 else -math.inf
    )


def loss_with_standard_error(points: float, standard_error: float, samples: int, unseen: float) -> Loss:
    """Return a loss that is no mean of its samples, such as mAP's, with an interval like that of `mean_loss`."""
    return _widened_t_loss(points, samples, (standard_error**2 * samples, 0, 1), unseen, -math.inf)


def _widened_t_loss(
    mean: float, samples: int, moments: tuple[float, float, float], unseen: float, floor: float
) -> Loss:
    """Return a loss whose t interval allows for `UNSEEN_ROWS`, and reaches no lower than `floor`.

    `moments` are the means of each sample's squared weight times its deviation to the powers 2, 1 and 0.
    """
    from scipy.special import stdtrit

    squares, slope, weight_squares = moments

    def bound(count: float, added: float, sign: int) -> float:
        """Return one end of the interval, after adding UNSEEN_ROWS rows that each lose `added`."""
        rows = count + UNSEEN_ROWS
        centre = (count * mean + UNSEEN_ROWS * added) / rows
        shift = centre - mean
        spread = count * (squares - 2 * shift * slope + shift**2 * weight_squares) + UNSEEN_ROWS * (added - centre) ** 2
        return centre + sign * float(stdtrit(rows - 1, 0.975)) * math.sqrt(max(0, spread) / (rows - 1) / rows)

    def interval_at(count: float) -> Interval:
        return max(floor, bound(count, min(0, mean), -1)), bound(count, max(unseen, mean), 1)

    return Loss(mean, samples, interval_at)

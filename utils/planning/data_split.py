"""Divides the user's data between calibration, the search of --tune, and the verdict on its winner.

The rows are in one fixed shuffle. The verdict takes them from its start, as any run does, the search takes those that
follow, and calibration takes them from its end.
"""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass

from veribench.core.analysis.quality.losses import share_lost
from veribench.core.schema.quality import DEFAULT_MAX_QUALITY_LOSS, DataSet
from veribench.utils.config import Workload
from veribench.utils.datasets.rows import Row
from veribench.utils.options.request import Entry
from veribench.utils.options.script_args import parse_params

MAX_HELD_OUT_SAMPLES = 64  # of --data, for calibration
MIN_VERDICT_UNITS = 24  # samples or queries, however wide the limit is
VERDICT_WINDOWS, MIN_WINDOW_WORDS = 12, 128  # a word is at least one token
# These are shares of the rows that a verdict needs.
FEWEST_FOR_THE_SEARCH, SMALLEST_DRAW = 1 / 3, 1 / 5
SEARCH_GROWTH = 4  # from one look of the search to the next

Draw = Callable[[int, int], tuple[DataSet, list[Row]]]  # takes a number of rows, and how many to pass over first


def held_out_count(rows: int) -> int:
    """Return how many rows to keep for calibration: a tenth, but enough to calibrate on where the data is small."""
    return min(MAX_HELD_OUT_SAMPLES, max(rows // 10, min(8, rows // 2)))


@dataclass(frozen=True)
class SearchSplit:
    """The draws for the search and for the verdict. In each list, a draw contains those before it."""

    search: list[DataSet]
    final: list[DataSet]
    fewest_final: int = 0  # the rows with which a lossy candidate can be shown to keep its quality
    shortage: str | None = None  # why no lossy candidate can. The search and the verdict then share their samples

    def describe(self) -> str:
        """Return a clause that says how many rows each side has."""
        return f"{self.search[-1].samples:,} guide the search, up to {self.final[-1].samples:,} others judge its winner"


@dataclass(frozen=True)
class SearchSplitter:
    """Splits data for a request with these values of --max-samples and --max-quality-loss."""

    max_samples: int | None
    max_quality_loss: float | None

    @property
    def _limit(self) -> float:
        return DEFAULT_MAX_QUALITY_LOSS if self.max_quality_loss is None else self.max_quality_loss

    def split(
        self, entry: Entry, workload: Workload, draw: Draw, usual: list[Row], rows: int, for_calibration: int
    ) -> SearchSplit:
        """Return the split of data that has so many `rows`. `usual` are those that an ordinary run would score."""
        needed, available = self._rows_for_a_verdict(entry, workload, usual), rows - for_calibration
        if shortage := self._shortage(needed, rows, for_calibration, len(usual)):
            final = self._final_draws(draw, len(usual), MIN_VERDICT_UNITS * SEARCH_GROWTH, 0)
            return SearchSplit(final[:1], final, shortage=shortage)
        assert needed
        most = min(len(usual), max(needed, available - max(_for_the_search(needed), available // 5)))
        smallest = math.ceil(SMALLEST_DRAW * needed)
        final = self._final_draws(draw, most, smallest, needed)
        sizes = [min(available - most, max(most // SEARCH_GROWTH, needed))]
        while sizes[0] // SEARCH_GROWTH >= smallest:
            sizes.insert(0, sizes[0] // SEARCH_GROWTH)
        search = [draw(size, final[-1].samples)[0] for size in sizes]
        if search[-1].samples < smallest:
            shortage = "nearly all the rows of the data are copies of each other"
            return SearchSplit(final[:1], final, shortage=shortage)
        return SearchSplit(search, final, draw(needed, 0)[0].samples)

    def _final_draws(self, draw: Draw, most: int, smallest: int, needed: int) -> list[DataSet]:
        """Return the draws that a verdict may use, from which the time that is left chooses unless the user has."""
        halves = itertools.takewhile(lambda size: size >= smallest, (most >> times for times in itertools.count(1)))
        sizes = [most] if self.max_samples else sorted({most, *halves, needed or most})
        return [draw(size, 0)[0] for size in sizes]

    def _rows_for_a_verdict(self, entry: Entry, workload: Workload, usual: list[Row]) -> int | None:
        """Return the fewest rows that can show a lossy model to be within the limit, or None if no number can."""
        distinct = list({row.identity: row for row in usual}.values())
        if not self._limit:
            return None
        if workload.is_llm:
            given = parse_params(entry.script_args, workload.params)[0].get("prompt_tokens", [])
            words = sum(max(len((row.text or "").split()), len(row.text or "") // 8) for row in distinct)
            return math.ceil(VERDICT_WINDOWS * max([MIN_WINDOW_WORDS, *given]) * len(usual) / max(1, words))
        units = share_lost(0, 1).samples_needed(self._limit)
        is_ranked = workload.ranks_passages and any(row.text_pair for row in usual)
        present = len({row.text for row in usual}) if is_ranked else len(distinct)
        return units and math.ceil(max(units, MIN_VERDICT_UNITS) * len(usual) / present)

    def _shortage(self, needed: int | None, rows: int, for_calibration: int, scored: int) -> str | None:
        """Return why no lossy winner could be proved, with what would be enough."""
        if not needed:
            return f"no number of samples can show a loss of at most {self._limit:g}. Raise --max-quality-loss"
        total = needed + _for_the_search(needed)
        if rows - for_calibration < total:
            enough = next(n for n in itertools.count(total) if not for_calibration or n - held_out_count(n) >= total)
            return (
                f"proving that one keeps its quality takes at least {enough:,} rows, and the data has {rows:,}. "
                "Give more, or raise --max-quality-loss"
            )
        if scored < needed:
            return f"proving that one keeps its quality takes --max-samples {needed} or more"
        return None


def _for_the_search(needed: int) -> int:
    return math.ceil(FEWEST_FOR_THE_SEARCH * needed)

"""Divides the user's data between calibration, the search of --tune, and the verdict on its winner.

The rows are in one fixed shuffle. The verdict takes them from its start, as any run does, the search takes those that
follow, and calibration takes them from its end.
"""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass

from veribench.core.analysis.quality.losses import share_lost
from veribench.core.schema.quality import DEFAULT_MAX_QUALITY_LOSS, SEQUENCE_KINDS, DataSet
from veribench.utils.config import Workload
from veribench.utils.datasets.rows import Row
from veribench.utils.options.request import Entry
from veribench.utils.options.script_args import parse_params

MAX_HELD_OUT_SAMPLES = 64  # of --data, for calibration
MIN_VERDICT_UNITS = 24  # samples or queries, however wide the limit is
VERDICT_WINDOWS, MIN_WINDOW_WORDS = 12, 128  # a word is at least one token
# These are shares of the rows that a verdict needs.
FEWEST_FOR_THE_SEARCH, SMALLEST_DRAW = 1 / 3, 1 / 5
ENOUGH_FOR_THE_SEARCH = 0.75  # of its share, since a draw loses copies and the rows of an incomplete query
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
    timing: DataSet  # for trials. The best batch size depends on the rare long texts, so it has as many as it can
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
        self, entry: Entry, workload: Workload, draw: Draw, usual: list[Row], calibration: list[Row]
    ) -> SearchSplit:
        """Return the split. `usual` are the rows that an ordinary run would score, and `calibration` those for int8."""
        needed = self._rows_for_a_verdict(entry, workload, usual, calibration)
        rows, for_calibration = draw(len(usual), 0)[0].rows, 0 if entry.calibration else len(calibration)
        shortage, available = self._shortage(needed, rows, for_calibration, len(usual)), rows - for_calibration
        if needed and not shortage:
            fewest, smallest = _for_the_search(needed), math.ceil(SMALLEST_DRAW * needed)
            most = min(len(usual), max(needed, available - max(fewest, available // 5)))
            # The search gets no copy of a held-out row, so data with many copies must hold fewer out.
            for size in [most] if self.max_samples else dict.fromkeys([most, max(needed, most // 2), needed]):
                final = self._final_draws(draw, size, smallest, needed)
                counts = [min(available - size, max(size // SEARCH_GROWTH, needed))]
                while counts[0] // SEARCH_GROWTH >= smallest:
                    counts.insert(0, counts[0] // SEARCH_GROWTH)
                search = {data.samples: data for data in (draw(count, final[-1].samples)[0] for count in counts)}
                if max(search) >= ENOUGH_FOR_THE_SEARCH * fewest:
                    has_lengths = final[-1].kind in SEQUENCE_KINDS
                    timing = draw(min(available - size, len(usual)) if has_lengths else counts[0], final[-1].samples)[0]
                    return SearchSplit(list(search.values()), final, timing, draw(needed, 0)[0].samples)
            shortage = (
                f"the search needs {fewest:,} rows that are no copies of the {size:,} that judge its winner. "
                f"Give more distinct rows{', or a lower --max-samples' if self.max_samples else ''}"
            )
        final = self._final_draws(draw, len(usual), MIN_VERDICT_UNITS * SEARCH_GROWTH, 0)
        return SearchSplit(final[:1], final, final[-1], shortage=shortage)

    def _final_draws(self, draw: Draw, most: int, smallest: int, needed: int) -> list[DataSet]:
        """Return the draws that a verdict may use, from which the time that is left chooses unless the user has."""
        halves = itertools.takewhile(lambda size: size >= smallest, (most >> times for times in itertools.count(1)))
        sizes = [most] if self.max_samples else sorted({most, *halves, needed or most})
        return [draw(size, 0)[0] for size in sizes]

    def _rows_for_a_verdict(
        self, entry: Entry, workload: Workload, usual: list[Row], calibration: list[Row]
    ) -> int | None:
        """Return the fewest rows that can show a lossy model to be within the limit, or None if no number can.

        A copy of an earlier row or of a calibration row adds no evidence.
        """
        if not self._limit:
            return None
        if workload.is_llm:
            given = parse_params(entry.script_args, workload.params)[0].get("prompt_tokens", [])
            wanted: int | None = VERDICT_WINDOWS * max([MIN_WINDOW_WORDS, *given])
        else:
            units = share_lost(0, 1).samples_needed(self._limit)
            wanted = units and max(units, MIN_VERDICT_UNITS)
        if not wanted:
            return None
        is_ranked = workload.ranks_passages and any(row.text_pair for row in usual)
        seen, evidence = {row.text if is_ranked else row.identity for row in calibration}, 0
        for number, row in enumerate(usual):
            if (unit := row.text if is_ranked else row.identity) not in seen:
                if evidence >= wanted:
                    return number
                seen.add(unit)
                evidence += max(len((row.text or "").split()), len(row.text or "") // 8) if workload.is_llm else 1
        return math.ceil(wanted * len(usual) / max(1, evidence))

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
            return f"proving that one keeps its quality takes --max-samples {needed} or more, and enough distinct rows"
        return None


def _for_the_search(needed: int) -> int:
    return math.ceil(FEWEST_FOR_THE_SEARCH * needed)

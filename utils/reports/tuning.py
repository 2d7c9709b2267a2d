"""Shows a --tune search: its space before it starts, its progress, and its answer with what was dropped."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from veribench.core.analysis.quality.assessment import describe_quality
from veribench.core.analysis.tuning.candidates import SETTINGS, candidate_name, configurations, is_repairable
from veribench.core.analysis.tuning.outcome import gap_to_baseline, is_searching, tuned_winner
from veribench.core.common.formatting import format_duration, pluralize
from veribench.core.common.notices import WarningKind
from veribench.core.scheduler.orchestrator import Progress
from veribench.core.schema import Cell, Result, Run
from veribench.core.schema.run import Duel
from veribench.core.schema.tuning import DropKind, Screening, Tuning, tune_seconds
from veribench.utils.options.script_args import join_words
from veribench.utils.reports.document import Decision, Table
from veribench.utils.reports.labels import describe_gap, describe_speed, short_name
from veribench.utils.reports.progress import SCORING_LINE_INTERVAL_S
from veribench.utils.reports.quality import quality_sentence
from veribench.utils.reports.reproduce import program_command
from veribench.utils.reports.tables import make_table
from veribench.utils.reports.terminal import print_line

from rich.console import Console

MAX_NAMED = 4
# Each kind has its heading in the table, and its words in the answer.
DROP_KINDS: dict[DropKind, tuple[str, str]] = {
    "quality": ("quality", "for their quality"),
    "budget": ("over budget", "for missing the budget"),
    "failed": ("failed", "since they failed or cannot run here"),
    "slower": ("slower", "as no faster"),
    "ceiling": ("ceiling", "untried, since the hardware's ceilings rule them out"),
    "no_time": ("no time", ""),
}
SETTING_COLUMNS = dict(
    zip(SETTINGS, ("Batch sizes", "Threads", "KV cache", "Flash attention", "Micro-batch", "Batching"), strict=True)
)


def space_table(candidates: Sequence[Cell], tuning: Tuning) -> Table:
    """Return a table with a row for each configuration, and the values of its settings."""
    rows = [
        {"Configuration": candidate_name(each.spec, with_settings=False)}
        | {
            column: " ".join(str(value or "default") for value in each.ladders[name])
            if len(each.ladders[name]) > 1 or name == "batch_size"
            else ""
            for name, column in SETTING_COLUMNS.items()
        }
        for each in configurations(candidates)
    ]
    repairs = tuning.may_repair and any(map(is_repairable, (cell.spec for cell in candidates)))
    note = "If int8 loses quality, other calibration methods are tried, and then layers are left in floating point."
    return make_table("The space of the search", rows, set(), [note if repairs else None])


class SearchProgress(Progress):
    """Prints a line for each step of a search, with the time that it has used and the best candidate so far."""

    def __init__(self, console: Console, seconds: float, left_s: Callable[[], float]) -> None:
        self.leader: str | None = None
        self._shown_leader: str | None = None
        self._console = console
        self._seconds = seconds
        self._left_s = left_s
        self._next_line_at = 0.0

    def step(self, doing: str) -> None:
        """Print what the search is about to do, and before that the leader if it has changed."""
        if self.leader != self._shown_leader:
            print_line(self._console, f"     best so far: {self.leader}", "bold")
        self._shown_leader, self._next_line_at = self.leader, time.monotonic() + SCORING_LINE_INTERVAL_S
        print_line(self._console, f"     {self._seconds - self._left_s():.0f} of {self._seconds:g} s: {doing}")

    def outcome(self, text: str) -> None:
        """Print what a step has found."""
        print_line(self._console, f"         {text[:200]}", "dim")

    def scored(self, screening: Screening) -> None:
        """Print what scoring has found."""
        quality = screening.quality
        if screening.failure or (quality and quality.verdict != "reference"):
            self.outcome(screening.failure or (describe_quality(quality) if quality else ""))

    def scoring(self, cell: Cell, done: int, total: int) -> None:
        if time.monotonic() > self._next_line_at:
            self._next_line_at = time.monotonic() + SCORING_LINE_INTERVAL_S
            self.outcome(f"{done:,} of {total:,} scored by {candidate_name(cell.spec)}")

    def round_started(self, cell: Cell, number: int) -> None:
        self.outcome(f"round {number}/{cell.spec.rounds} of {candidate_name(cell.spec)}")

    def pair_started(self, duel: Duel, cells: Sequence[Cell]) -> None:
        """Print that a live pair of the winner and the baseline is starting."""
        self.step(f"timing the winner against the baseline in live pair {len(duel.log_ratios) + 1}")


def dropped_table(tuning: Tuning) -> Table:
    """Return a table of the candidates that did not win. Those with one reason share a row."""
    names: defaultdict[tuple[DropKind, str, str], list[str]] = defaultdict(list)
    for each in sorted(tuning.dropped, key=lambda each: list(DROP_KINDS).index(each.kind)):
        names[each.kind, each.figure or "", each.reason].append(each.name)
    rows = [
        {"Candidates": "; ".join(group), "Dropped": DROP_KINDS[kind][0], "In its trial": figure, "Why": reason}
        for (kind, figure, reason), group in names.items()
    ]
    trials, candidates = pluralize(len(tuning.trials), "trial"), pluralize(tuning.candidates, "candidate")
    title = f"What the search dropped, after {trials} among {candidates}"
    return make_table(title, rows, {"In its trial"}, ["A trial is one short round, so its figure is only rough."])


def tuning_decision(run: Run, run_file: Path | None) -> Decision:
    """Return a search's winner with its evidence, and what was dropped or left untried."""
    tuning = run.tuning
    assert tuning
    if winner := tuned_winner(run):
        speed_up, *lines = _evidence(run, winner)
        headlines = [f"Winner: {short_name(winner)}, with {describe_speed(winner)}.", speed_up]
    else:
        headlines, lines = [_why_no_winner(run, tuning, run_file)], []
    names: defaultdict[DropKind, list[str]] = defaultdict(list)
    for each in tuning.dropped:
        names[each.kind].append(each.name)
    for kind, (_, words) in DROP_KINDS.items():
        if words and names[kind]:
            lines.append(f"Dropped {words}: {_some(names[kind])}.")
    if names["no_time"]:
        advice = f" A longer --tune than {tune_seconds(run.config):g} reuses all that is cached." if winner else ""
        lines.append(f"There was no time for {_some(names['no_time'])}.{advice}")
    lines += tuning.notes
    if winner and tuning.config_file:
        file = str(run_file.parent / tuning.config_file) if run_file else tuning.config_file
        where = "" if run_file else ", from the run's output folder"
        lines.append(
            f"To measure the winner again{where}: {program_command('benchmark')} {join_words(['--config', file])}"
        )
    return Decision("good" if winner else "warning" if is_searching(run) else "bad", headlines, lines)


def _some(names: list[str]) -> str:
    more = len(names) - MAX_NAMED
    return "; ".join(names[:MAX_NAMED]) + (f"; and {more} more" if more > 0 else "")


def _evidence(run: Run, winner: Result) -> Iterator[str]:
    """Yield a sentence on the winner's speed against the baseline, and one on its quality."""
    assert run.tuning
    if compared := gap_to_baseline(run, winner):
        baseline, gap = compared
        source = pluralize(gap.pairs, "live pair") if gap.pairs else pluralize(len(winner.rounds), "fresh round")
        doubt = {
            "faster": "",
            "slower": " So the model as you gave it is faster, but it was outside the search or its limits.",
        }.get(gap.outcome, " That does not show it to be faster.")
        yield f"It is {describe_gap(gap, f'the baseline, {short_name(baseline)}', source)}{doubt}"
    elif winner.id == run.tuning.baseline:
        yield "That is the model as you gave it, in which the search changed at most the batch size."
    else:
        yield "The baseline could not be timed at that batch size, so there is no speed-up to give."
    quality = winner.quality
    if quality and quality.verdict == "kept":
        unseen = " Neither the search nor calibration saw those samples." if run.tuning.fewest_final_samples else ""
        if unseen and winner.warning_text(WarningKind.CALIBRATED_ON_SCORED_DATA):
            unseen = " The search never saw those samples, and the ones that also calibrated it add no evidence."
        yield f"Its quality is kept: {describe_quality(quality, winner.metrics)}.{unseen}"
    else:
        yield quality_sentence(winner)


def _why_no_winner(run: Run, tuning: Tuning, run_file: Path | None) -> str:
    if is_searching(run):
        command = f"{program_command('benchmark')} {join_words(['--resume', str(run_file or run.run_id)])}"
        longer = f"--tune {2 * max(60, round(tuning.spent_s), round(tune_seconds(run.config)))}"
        if tuning.needs_more_time:
            return f"There is no winner yet, and no time to confirm another candidate. To go on: {command} {longer}"
        after = format_duration(tuning.spent_s)
        return f"No winner is confirmed yet, after {after}. To finish (add {longer} to search on): {command}"
    if len(tuning.dropped) == 1:
        return f"There is no winner: {tuning.dropped[0].name}: {tuning.dropped[0].reason.rstrip('.')}."
    return "There is no winner, since no candidate both met the limits and kept the quality."

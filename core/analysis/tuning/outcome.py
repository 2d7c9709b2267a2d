"""Reads the outcome of a search from its run."""

from veribench.core.analysis.ranking.gaps import SpeedComparer, SpeedGap
from veribench.core.analysis.ranking.rankings import rankings
from veribench.core.schema import Result, Run


def is_searching(run: Run) -> bool:
    """Return whether the run has a search that --resume would continue."""
    return bool(run.tuning and run.pending and not run.tuning.finalists)


def tuned_winner(run: Run) -> Result | None:
    """Return the result that the run's search has confirmed. That is the baseline if it may win and proved faster."""
    finalists = [r for r in run.results if run.tuning and r.id in run.tuning.finalists and r.status == "PASS"]
    ranked = rankings(finalists, run.config.get("max_latency_ms"), include_single_cells=True, duels=run.duels)
    return next((ranking.leads[-1].leader for ranking in ranked if ranking.leads), None)


def gap_to_baseline(run: Run, winner: Result) -> tuple[Result, SpeedGap] | None:
    """Return the baseline and how much faster the winner is, unless it is the baseline or that could not be timed."""
    for result in run.results:
        if run.tuning and result.id == run.tuning.baseline != winner.id and result.status == "PASS":
            return result, SpeedComparer(run.duels).gap(winner, result, winner.headline.name)
    return None

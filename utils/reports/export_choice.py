"""Choose the cell of each model to export, and explain why a faster one may not be exported."""

import math
from dataclasses import dataclass, field

from veribench.core.analysis.metrics.readings import reported_headline, typical_latency_ms
from veribench.core.analysis.quality.assessment import describe_quality
from veribench.core.analysis.ranking.rankings import RankedCell, Ranking, configuration_key, rank_run, rankings
from veribench.core.analysis.tuning.candidates import is_pruned
from veribench.core.common.notices import WarningKind
from veribench.core.schema import Result, Run
from veribench.core.schema.quality import VERDICT_RULES_VERSION
from veribench.utils.reports.labels import short_name
from veribench.utils.reports.quality import explain_undecided


def export_refusal(result: Result) -> str | None:
    """Return why a cell must not be exported, with what would decide it. Return None if it may be."""
    quality = result.quality
    if quality and quality.verdict == "lost":
        return describe_quality(quality, result.metrics)
    if quality and quality.verdict == "undecided":
        return f"its quality is undecided: {explain_undecided(result, quality)}"
    if budget_warning := result.warning_text(WarningKind.BUDGET_NOT_APPLIED):
        return f"it is not shown to meet the --budget: {budget_warning}"
    change = _weight_change(result)
    if not quality or not quality.data_digest:
        if change:
            return f"it is {change}, and was not scored on your own samples. Measure it again with --data"
        if result.precision != "fp32" and result.spec.precision != "native":
            return _why_parity_proves_nothing(result)
    elif change and quality.rules != VERDICT_RULES_VERSION:
        return f"it is {change}, and an earlier Veribench with weaker checks gave its verdict. Measure it again"
    return None


def _weight_change(result: Result) -> str | None:
    """Return how the cell's weights differ from the user's model, if only scoring on data can judge that."""
    spec = result.spec
    is_another_model = spec.reference not in (None, spec.source)
    was_quantized = result.was_quantized or result.recipe  # Older results have only the recipe.
    if was_quantized or (is_another_model and (spec.is_int8 or spec.precision == "native")):
        return "quantized"
    if is_pruned(spec):
        return "pruned"
    # Older results do not say whether a user's variant changes the weights.
    return "a variant with other weights" if spec.variant_source and result.changes_weights is not False else None


def _why_parity_proves_nothing(result: Result) -> str | None:
    """Return the warning that a parity check over many rows could not compare the outputs, if any."""
    compared_on_many_rows = "parity_rows" in result.metrics
    return result.warning_text(WarningKind.NOT_COMPARED) if compared_on_many_rows else None


@dataclass
class ExportChoice:
    """The cells of one model that are within the latency limit, and why some of them cannot be exported."""

    run: Run
    places: list[RankedCell]
    refusals: dict[str, str] = field(default_factory=dict)  # the reason, by cell id

    @classmethod
    def of(cls, run: Run, ranking: Ranking) -> "ExportChoice":
        """Return the choice among a ranking's cells, with the unproven ones already ruled out."""
        limit = run.config.get("max_latency_ms") or math.inf
        places = [p for p in (*ranking.places, *ranking.rejected) if (typical_latency_ms(p.result) or 0) <= limit]
        reasons = {place.result.id: export_refusal(place.result) for place in places}
        for result in (place.result for place in places):
            if run.tuning and result.id not in run.tuning.finalists:
                reasons[result.id] = "it is only the baseline of the search"
        return cls(run, places, {cell_id: reason for cell_id, reason in reasons.items() if reason})

    @property
    def winner(self) -> RankedCell | None:
        """Return the cell with the best throughput among those that are not ruled out."""
        ranking = self._ranking_of_remaining()
        leader = ranking.for_throughput[0] if ranking else None
        return next((place for place in self.places if place.result is leader), None)

    @property
    def rivals(self) -> list[Result]:
        """Return the cells that could be exported too, and are too close to the winner to call."""
        ranking = self._ranking_of_remaining()
        return ranking.leads[-1].too_close if ranking else []

    def rule_out(self, result: Result, reason: str, whole_model: bool) -> None:
        """Rule out a cell whose export failed, at every batch size.

        With `whole_model`, also rule out every other cell that has the same model source.
        """
        for other in (place.result for place in self.places):
            is_same_model = other.spec.source == result.spec.source
            if configuration_key(other) == configuration_key(result) or (whole_model and is_same_model):
                self.refusals.setdefault(other.id, reason)

    def ruled_out_sentences(self) -> list[str]:
        """Return a sentence for each ruled-out configuration that is faster than the winner.

        If there is no winner, every ruled-out configuration gets one.
        """
        winner = self.winner
        refused = [place.result for place in self.places if place.result.id in self.refusals]
        faster = [result for result in refused if not winner or _speed(result) > _speed(winner.result)]
        fastest: dict[tuple[str, str], Result] = {}
        for result in sorted(faster, key=_speed, reverse=True):
            fastest.setdefault((configuration_key(result), self.refusals[result.id]), result)
        verb = "is faster, but was passed over" if winner else "was passed over"
        return [f"{short_name(result)} {verb}: {reason.rstrip('.')}." for (_, reason), result in fastest.items()]

    def _ranking_of_remaining(self) -> Ranking | None:
        rest = [place.result for place in self.places if place.result.id not in self.refusals]
        return next(iter(rankings(rest, include_single_cells=True, duels=self.run.duels)), None)


def export_choices(run: Run) -> list[ExportChoice]:
    """Return a choice for each model that was timed in inference."""
    choices = (ExportChoice.of(run, ranking) for ranking in rank_run(run, include_single_cells=True))
    return [choice for choice in choices if choice.places and choice.places[0].result.mode == "inference"]


def models_without_a_choice(run: Run, choices: list[ExportChoice]) -> list[str]:
    """Return the models that should each get an export, but have no cell that could win."""
    measured = (r for r in run.results if r.status != "SKIP" and r.mode == "inference" and not r.spec.reference)
    placed = {place.result.model for choice in choices for place in choice.places}
    return [model for model in dict.fromkeys(result.model for result in measured) if model not in placed]


def _speed(result: Result) -> float:
    """Return the headline figure, signed so that higher is always better."""
    value = reported_headline(result) or 0
    return value if result.headline.higher_is_better else -value

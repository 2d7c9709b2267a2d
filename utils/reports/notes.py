"""Report what went wrong in a run: its failures and skips with their reasons, and each warning once."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from veribench.core.analysis.metrics.readings import reported_headline
from veribench.core.analysis.quality.assessment import describe_quality
from veribench.core.analysis.ranking.rankings import Ranking, configuration_key, is_rejected
from veribench.core.common.formatting import pluralize
from veribench.core.common.notices import Fault, WarningKind
from veribench.core.schema import Finding, Result
from veribench.utils.reports.document import Decision, Log, Note
from veribench.utils.reports.labels import name_without_batch, short_name
from veribench.utils.reports.text import first_few, format_number, format_speed_up_range

REASONS_IN_ANSWER = 3  # for failures, and as many again for skips
LONGEST_REASON_IN_ANSWER = 300
# The cell ran as it should and a figure missed its limit, so its log has nothing to do with the failure.
LIMIT_FAULTS = (Fault.QUALITY_LOST, Fault.OVER_BUDGET, Fault.BUDGET_UNPROVEN, Fault.RATE_TOO_HIGH)
# Each cell words these with figures of its own, but they have one cause, so one cell's text stands for all.
WARNINGS_WITH_ONE_CAUSE = (
    *(WarningKind.BUSY_CPU, WarningKind.BUSY_GPU, WarningKind.NOISY, WarningKind.THROTTLING, WarningKind.PAUSED),
    *(WarningKind.UNSETTLED_WARM_UP, WarningKind.CLIENT_LAG, WarningKind.NO_STEADY_STATE, WarningKind.FALLING_BEHIND),
)


def name_cells(results: Sequence[Result]) -> str:
    """Name one configuration in full with its batch sizes, or several by their models and what they have in common."""
    if len(results) == 1:
        return short_name(results[0])
    batches = [f"b{result.batch_size}" for result in results if result.batch_size]
    if len(set(map(configuration_key, results))) == 1 and len(set(batches)) == len(results):
        return f"{name_without_batch(results[0])} {first_few(batches, 6)}"
    models = list(dict.fromkeys(result.model for result in results))
    shared = [
        {getattr(result, axis) for result in results} - {"eager", "native"}
        for axis in ("framework", "variant", "precision")
    ]
    alike = [f"{', '.join(sorted(values))}; " for values in shared if 0 < len(values) <= 2]
    return f"{first_few(models, 5)} ({''.join(alike)}{len(results)} cells)"


def relevant_log(result: Result) -> Log | None:
    """Return the end of a failed cell's log, unless the cell only missed a limit."""
    return Log(result.log_tail, result.log or "") if result.log_tail and result.fault not in LIMIT_FAULTS else None


def _by_reason(results: Iterable[Result], status: str) -> list[list[Result]]:
    """Return the cells of that status in groups that share a reason, with one group of each kind of fault first."""
    groups: defaultdict[str, list[Result]] = defaultdict(list)
    for result in results:
        if result.status == status:
            groups[result.reason].append(result)
    earlier_of_kind, seen = {}, Counter[str | None]()
    for reason, (first, *_) in groups.items():
        earlier_of_kind[reason] = seen[first.fault]
        seen[first.fault] += 1
    return [groups[reason] for reason in sorted(groups, key=earlier_of_kind.__getitem__)]


def missed_known_answers(results: Iterable[Result]) -> list[str]:
    """Return a sentence for each known answer that passing cells missed, which their checks tolerated."""
    by_remark: defaultdict[str, list[Result]] = defaultdict(list)
    for result in (result for result in results if result.status == "PASS"):
        for remark in dict.fromkeys(check.remark for check in result.checks if check.remark):
            by_remark[remark].append(result)
    return [f"{name_cells(members)} passed, but {remark}." for remark, members in by_remark.items()]


def problems_decision(results: Sequence[Result], rankings: Sequence[Ranking] = ()) -> Decision | None:
    """Return the part of an answer that says what failed, was skipped or missed a known answer, and why."""
    failures, skips = _by_reason(results, "FAIL"), _by_reason(results, "SKIP")
    rejected = sum(map(is_rejected, results))
    counts = {
        "lost too much quality": rejected,
        "failed": sum(map(len, failures)) - rejected,
        "could not run": sum(map(len, skips)),
    }
    tally = " and ".join(f"{pluralize(count, 'cell')} {outcome}" for outcome, count in counts.items() if count)
    has_passed = any(result.status == "PASS" for result in results)
    headlines = [f"{tally}." if has_passed else f"No cell passed: {tally}."] if tally else []
    headlines += missed_known_answers(results)
    speed_ups = {place.result.id: place.speed_up for ranking in rankings for place in ranking.rejected}
    details = []
    for groups in (failures, skips):
        details += [_describe_problem(group, speed_ups) for group in groups[:REASONS_IN_ANSWER]]
        if rest := sum(map(len, groups[REASONS_IN_ANSWER:])):
            details.append(f"The notes give the reason for {pluralize(rest, f'more {groups[0][0].status}')}.")
    return Decision("bad" if failures else "warning", headlines, details) if headlines else None


def _describe_problem(group: Sequence[Result], speed_ups: dict[str, float | None]) -> str:
    first, reason = group[0], group[0].reason
    if is_rejected(first) and first.quality:
        speed = f"{format_number(reported_headline(first))} {first.headline.unit}" if len(group) == 1 else ""
        if ratios := [ratio for result in group if (ratio := speed_ups.get(result.id))]:
            speed = ", ".join(filter(None, [speed, f"{format_speed_up_range(ratios)} as fast as the baseline"]))
        evidence = Fault.QUALITY_LOST.message(describe_quality(first.quality, first.metrics))
        return f"FAIL {name_cells(group)}{f' ({speed})' if speed else ''}: {evidence}."
    if len(reason) > LONGEST_REASON_IN_ANSWER:
        reason = f"{reason[:LONGEST_REASON_IN_ANSWER]}... (the notes have the rest)"
    return f"{first.status} {name_cells(group)}: {reason}"


def problem_notes(results: Sequence[Result]) -> list[Note]:
    """Return a note for each failure or skip of which the answer does not say everything."""
    notes = []
    for status in ("FAIL", "SKIP"):
        for number, group in enumerate(_by_reason(results, status)):
            reason, log = group[0].reason, next(filter(None, map(relevant_log, group)), None)
            is_cut = len(reason) > LONGEST_REASON_IN_ANSWER and not is_rejected(group[0])
            if number >= REASONS_IN_ANSWER or is_cut or log:
                notes.append(Note(status, name_cells(group), reason, log))
    return notes


def warning_notes(results: Sequence[Result], findings: Sequence[Finding]) -> list[Note]:
    """Return one note for each warning, naming the cells that have it. One that a finding explains is left out."""
    explained = {(finding.id, finding.kind) for finding in findings}
    explained_kinds = {finding.kind for finding in findings if finding.kind in WARNINGS_WITH_ONE_CAUSE}
    groups: defaultdict[str, list[tuple[Result, str]]] = defaultdict(list)
    for result in results:
        for text in result.warnings:
            kind = result.kind_of(text)
            if (result.id, kind) not in explained and kind not in explained_kinds:
                groups[str(kind) if kind in WARNINGS_WITH_ONE_CAUSE else text].append((result, text))
    notes = []
    for (first, text), *rest in groups.values():
        if all(other == text for _, other in rest):
            notes.append(Note("warning", name_cells([first, *(result for result, _ in rest)]), text))
        else:
            notes.append(Note("warning", short_name(first), f"{text} (also in {pluralize(len(rest), 'other cell')})"))
    return notes


def finding_notes(results: Sequence[Result], findings: Sequence[Finding]) -> list[Note]:
    """Return a note for each kind of finding. The first cell that has it serves as the evidence."""
    by_kind: defaultdict[str, list[Finding]] = defaultdict(list)
    for finding in findings:
        by_kind[finding.kind].append(finding)
    by_id, notes = {result.id: result for result in results}, []
    for kind, (first, *rest) in by_kind.items():
        others = {finding.id for finding in rest}
        if kind in WARNINGS_WITH_ONE_CAUSE:
            others |= {result.id for result in results if result.warning_text(WarningKind(kind))} - {first.id}
        more = f" (also in {pluralize(len(others), 'other cell')})" if others else ""
        name = short_name(by_id[first.id]) if first.id in by_id else first.id
        notes.append(Note(kind, "", f"{name}: {first.evidence}{more}. Next: {first.next_step}."))
    return notes

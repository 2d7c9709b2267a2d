"""Checks whether a model got slower, from run files, live pairs or the history. See `python compare.py --help`."""

import argparse
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from veribench.core.analysis.gate.stored_runs import GateSettings, compare_runs
from veribench.core.analysis.gate.verdicts import Comparison, hardware_differences
from veribench.core.analysis.metrics.readings import (
    available_metrics,
    has_direction,
    missing_direction_message,
    split_direction,
)
from veribench.core.common.arguments import Parser, non_negative_number, percentage, positive_int
from veribench.core.common.errors import UsageError, unknown_name_error
from veribench.core.common.files import user_path
from veribench.core.process.credentials import redact_secrets
from veribench.core.schema import Result
from veribench.utils.commands.exit_handling import exit_quickly, run_command
from veribench.utils.commands.save_baseline import save_baseline
from veribench.utils.options.flags import add_output_dir, default_output_dir
from veribench.utils.options.script_args import join_words
from veribench.utils.reports.comparison import comparison_document
from veribench.utils.reports.comparison_formats import FORMATS, show, show_refusal
from veribench.utils.reports.labels import run_name
from veribench.utils.reports.machines import hardware_mismatch
from veribench.utils.reports.reproduce import add_settling_commands, program_command
from veribench.utils.reports.text import one_line
from veribench.utils.results import HISTORY_FILE, read_run
from veribench.utils.store.history_queries import entries_for_run_variance
from veribench.utils.store.run_lookup import find_run

EXAMPLES = """examples:
  %(prog)s previous last --threshold 5
  %(prog)s --baseline "--script old.py" --candidate "--script new.py"
  %(prog)s previous last --format html > comparison.html
  %(prog)s --history
  %(prog)s last --save-baseline speed.json

exit: 0 the gate passes, 1 it fails, 2 nothing could be compared or the input is bad"""


class _AlreadyReported(UsageError):
    """An error whose cause the printed comparison already gives, so Markdown or HTML need not repeat it."""


def build_parser() -> Parser:
    """Return the parser of compare.py's flags."""
    parser = Parser(
        description="Tell a real change in speed from noise.",
        epilog=EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        passthrough_flags=["--baseline", "--candidate"],
    )
    add = parser.add_argument
    add(
        "runs",
        nargs="*",
        metavar="RUN",
        help="baseline, then candidate: a run file, run id, tag, commit, `last` or `previous`",
    )
    add("--baseline", metavar='"FLAGS"', help="benchmark.py flags for the old side of live pairs")
    add("--candidate", metavar='"FLAGS"', help="benchmark.py flags for the new side")
    add(
        "--history",
        nargs="?",
        const="",
        metavar="FILE",
        help="find lasting changes in speed in the history; with two runs, the history that gives their noise",
    )
    add(
        "--save-baseline",
        type=user_path,
        metavar="FILE",
        help="write one run as a small file to commit and gate against",
    )
    add(
        "--threshold",
        type=percentage,
        default=5.0,
        metavar="PERCENT",
        help="the smallest change that counts (default 5)",
    )
    add(
        "--max-quality-loss",
        type=non_negative_number,
        metavar="POINTS",
        help="the quality that may be lost between runs on the same --data (default: the candidate's limit)",
    )
    add(
        "--metric",
        nargs="+",
        action="extend",
        default=[],
        metavar="NAME",
        help="the metrics to compare (default: set by each workload)",
    )
    add(
        "--method",
        choices=["statistical", "threshold"],
        default="statistical",
        help="threshold compares the figures alone, ignoring noise",
    )
    add("--strict", action="store_true", help="also fail on inconclusive, missing and not_comparable")
    add("--allow-different-hardware", action="store_true", help="compare runs from two kinds of machine")
    add("--max-pairs", type=positive_int, metavar="N", help="give up on a verdict after N live pairs (default 14)")
    add("--profile", action="store_true", help="after live pairs, find the layers behind each change in speed")
    add("--whole-rounds", action="store_true", help="never hold both sides of live pairs in memory")
    add(
        "--format",
        choices=FORMATS,
        default="text",
        help="the output format (default text)",
    )
    add_output_dir(parser)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line, and return its exit code."""

    def command() -> int:
        args = build_parser().parse_args(argv)
        # The BLAS threads would spin for most of a second while NumPy and SciPy load. Live pairs are left alone,
        # because their workers inherit the environment and their runs record it.
        if argv is None and args.baseline is None:
            os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
        try:
            return _dispatch(args)
        except UsageError as error:
            if not isinstance(error, _AlreadyReported):
                show_refusal(str(error), args.format)
            raise

    return run_command(command)


def _dispatch(args: argparse.Namespace) -> int:
    gate = GateSettings(args.threshold, args.metric, args.method == "threshold", args.max_quality_loss)
    if args.save_baseline:
        return _save_baseline(args)
    if args.baseline is not None or args.candidate is not None:
        if None in (args.baseline, args.candidate) or args.runs or args.history is not None:
            raise UsageError("live pairs take both --baseline and --candidate, and neither run files nor --history.")
        return _compare_live_pairs(args, gate)
    if args.max_pairs or args.whole_rounds:
        raise UsageError("--max-pairs and --whole-rounds apply only to --baseline and --candidate.")
    if args.profile:
        raise UsageError(
            "--profile applies to live pairs. Stored runs are compared by layer if both were made with it."
        )
    if len(args.runs) == 2:
        return _compare_stored_runs(args, gate)
    if args.history is not None and not args.runs:
        return _find_history_steps(args, gate)
    raise UsageError("give two runs, such as `previous last`; or --baseline and --candidate; or --history.")


def _save_baseline(args: argparse.Namespace) -> int:
    if len(args.runs) != 1 or (args.baseline, args.candidate, args.history) != (None, None, None):
        raise UsageError("--save-baseline takes one run, such as `last`, and compares nothing.")
    run = read_run(find_run(args.runs[0], args.output_dir))
    save_baseline(run, args.save_baseline)
    command = f"{program_command('compare')} {join_words([str(args.save_baseline), 'last'])}"
    print(one_line(f"Saved run {run_name(run)}. To gate against it: {command}"))
    return 0


def _compare_stored_runs(args: argparse.Namespace, gate: GateSettings) -> int:
    paths = [find_run(name, args.output_dir) for name in args.runs]
    baseline, candidate = map(read_run, paths)
    _check_metrics(gate, baseline.results + candidate.results)
    if hardware_differences(baseline.system, candidate.system) and not args.allow_different_hardware:
        raise UsageError(
            f"{hardware_mismatch(baseline, candidate)} Add --allow-different-hardware to compare them anyway."
        )
    nearby = {(folder / HISTORY_FILE).resolve() for folder in [args.output_dir, *(path.parent for path in paths)]}
    histories = [_history_path(args)] if args.history else sorted(path for path in nearby if os.path.isfile(path))
    comparison = compare_runs(
        baseline, candidate, gate, entries_for_run_variance(histories, baseline, candidate, _warn)
    )
    add_settling_commands(
        comparison, gate, None if args.output_dir == user_path(default_output_dir()) else args.output_dir
    )
    return _show_comparison(comparison, comparison.exit_code(args.strict), args)


def _compare_live_pairs(args: argparse.Namespace, gate: GateSettings) -> int:
    from veribench.utils.commands.live_pairs import compare_live
    from veribench.utils.planning.backend import installed_backends

    sides = {"baseline": args.baseline, "candidate": args.candidate}
    comparison = compare_live(
        sides, gate, args.output_dir, installed_backends(), args.max_pairs, args.whole_rounds, args.profile
    )
    for cell in comparison.cells:
        if cell.verdict == "inconclusive":
            cell.settle = _command_with_more_pairs(args, gate, 4 * (cell.pairs or 1))
    code = comparison.exit_code(args.strict)
    # A baseline that never runs would make this a gate that cannot fail.
    is_any_measured = any(cell.is_measured for cell in comparison.cells)
    return _show_comparison(comparison, code if is_any_measured or code == 1 else 2, args)


def _command_with_more_pairs(args: argparse.Namespace, gate: GateSettings, max_pairs: int) -> str:
    """Return the command that repeats this live comparison with a higher --max-pairs, without any credentials."""
    words = ["--baseline", redact_secrets(args.baseline), "--candidate", redact_secrets(args.candidate)]
    words += ["--threshold", f"{gate.threshold:g}"]
    if gate.metrics:
        words += ["--metric", *gate.metrics]
    if args.whole_rounds:
        words.append("--whole-rounds")
    if args.profile:
        words.append("--profile")
    return f"{program_command('compare')} {join_words(words)} --max-pairs {max_pairs}"


def _show_comparison(comparison: Comparison, code: int, args: argparse.Namespace) -> int:
    """Print the comparison and return `code`. For code 2, raise an error that says why the comparison is incomplete."""
    show(comparison_document(comparison, args.strict, code, readable=args.format != "text"), args.format)
    if code == 2:
        for change in (change for cell in comparison.cells for change in cell.metrics if change.lacks_direction):
            raise _AlreadyReported(f"{missing_direction_message(change.metric or '')}.")
        cause = next((note for cell in comparison.cells for note in cell.notes), "the runs have no cell in common")
        is_partly_compared = any(
            change.change_percent is not None for cell in comparison.cells for change in cell.metrics
        )
        problem = "no cell could be compared in full" if is_partly_compared else "nothing could be compared"
        raise _AlreadyReported(f"{problem}: {cause}")
    return code


def _find_history_steps(args: argparse.Namespace, gate: GateSettings) -> int:
    """Print the lasting changes in speed in the history. With --strict, return 1 if a series' latest is a slowdown."""
    from veribench.utils.reports.history import steps_document
    from veribench.utils.store.history_queries import read_series

    if gate.plain_threshold:
        raise UsageError("--method threshold does not apply to --history.")
    if gate.max_quality_loss is not None:
        raise UsageError("--max-quality-loss does not apply to --history.")
    path = _history_path(args)
    series = read_series(path, gate, _warn)
    if not series:
        raise UsageError(f"{path} holds no passing result. Run benchmark.py first.")
    _check_metrics(gate, [one_series.latest for one_series in series])
    for metric, request in (item for one_series in series for item in one_series.metrics_with_directions(gate).items()):
        if request is None:
            raise UsageError(f"{missing_direction_message(metric)}.")
    changes = [one_series.changes(gate) for one_series in series]
    steps, slowdowns = (
        [step for found, _ in changes for step in found],
        [each for _, found in changes for each in found],
    )
    code = int(args.strict and any(step.latest and step.verdict == "slower" for step in steps))
    show(
        steps_document(steps, slowdowns, [len(one_series.runs) for one_series in series], args.strict, code),
        args.format,
    )
    return code


def _history_path(args: argparse.Namespace) -> Path:
    path = user_path(args.history) if args.history else args.output_dir / HISTORY_FILE
    return path / HISTORY_FILE if os.path.isdir(path) else path


def _warn(text: str) -> None:
    print(f"warning: {one_line(text)}", file=sys.stderr)


def _check_metrics(gate: GateSettings, results: Sequence[Result]) -> None:
    """Raise UsageError if no passing result has a --metric, or if it is not known whether higher is better."""
    passed = [result for result in results if result.status == "PASS"]
    known = dict.fromkeys(name for result in passed for name in available_metrics(result))
    for metric in gate.metrics:
        if known and split_direction(metric)[0] not in known:
            raise unknown_name_error("metric", metric, known)
        if passed and not any(has_direction(result, metric) for result in passed):
            raise UsageError(f"{missing_direction_message(metric)}.")


if __name__ == "__main__":
    exit_quickly(main())

"""The command line of benchmark.py.

The flag of a setting is declared with the setting: in core/schema/axes.py, core/schema/options.py or request.py. Only
the flags that no config can give, such as --resume, are declared here.
"""

import argparse
import os
import shutil
import textwrap
from functools import partial
from typing import Any

from veribench import __version__
from veribench.core.common.arguments import Parser, device_name
from veribench.core.common.files import user_path
from veribench.core.schema.axes import AXES, AXIS_FLAGS, field_annotations
from veribench.core.schema.options import Flag, HelpSection
from veribench.utils.config import registry
from veribench.utils.options.merge import make_request
from veribench.utils.options.request import Request
from veribench.utils.options.script_args import builtin_params, join_words, split_words

EXAMPLES = """examples:
  %(prog)s --preset quick
  %(prog)s --framework pytorch onnx --model resnet18 resnet50 --precision fp32 --batch_size 1 4
  %(prog)s --model my-classifier/ --data val/ --tune --export ship/
  %(prog)s --server http://127.0.0.1:8000 --find-capacity --budget ttft_p95_ms=500

exit: 0 success, 1 a cell failed or nothing may be exported, 2 bad usage or input,
      3 every cell was skipped, 130 interrupted"""
# --help explains these flags and only names the rest, so that it fits a screen. --help-all explains every flag.
MAIN_FLAGS = (
    *("--preset", "--model", "--framework", "--precision", "--batch_size", "--device", "--script"),
    *("--data", "--export", "--tune", "--settle", "--budget", "--server", "--dry-run", "--dashboard", "--doctor"),
)


def default_output_dir() -> str:
    """Return the results folder to use when none is given."""
    return os.environ.get("VERIBENCH_RESULTS") or "benchmark_results"


def add_output_dir(parser: argparse._ActionsContainer) -> None:
    """Add the --output-dir flag, which benchmark.py and compare.py share."""
    parser.add_argument(
        "--output-dir",
        type=user_path,
        default=default_output_dir(),
        metavar="DIR",
        help="where run files and the history are (default: VERIBENCH_RESULTS, or benchmark_results)",
    )


def build_parser(prog: str | None = None) -> Parser:
    """Return the parser of benchmark.py's flags. `prog` is the program's name in usage and error messages."""
    parser = Parser(
        prog,
        usage="%(prog)s [--preset NAME | --model MODEL ... | --script FILE.py] [options]",
        description="Measure how fast models run here, with each answer checked.",
        epilog=EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        passthrough_flags=["--script-args", "--server-args"],
        add_help=False,
    )
    parser.add_argument("--version", action="version", version=f"veribench {__version__}")
    _add_matrix(parser.add_argument_group("matrix (each axis takes several values)"))
    _add_workload_parameters(parser.add_argument_group("the workloads' parameters (each takes several values)"))
    _add_settings(parser.add_argument_group("quality on your own data"), "quality")
    _add_measuring(parser.add_argument_group("measuring"))
    _add_settings(parser.add_argument_group("servers (Ollama's address is OLLAMA_HOST)"), "servers")
    _add_output(parser.add_argument_group("output"))
    _add_housekeeping(parser.add_argument_group("housekeeping"))
    parser.add_argument("-h", "--help", action=_ShortHelp, nargs=0, dest=argparse.SUPPRESS, help="this summary")
    parser.add_argument("--help-all", action="help", help="explain every flag")
    return parser


def flag_of(name: str) -> str:
    """Return the command-line flag of an option, or its config key if it has no flag."""
    if name in ("inputs", "kwargs"):
        return name
    return AXIS_FLAGS.get(name) or f"--{name.replace('_', '-')}"


def given_settings(args: argparse.Namespace) -> dict[str, object]:
    """Return the fields of a request that the user set by flags."""
    return {name: value for name, value in vars(args).items() if name in Request.model_fields and value is not None}


def request_from_args(args: argparse.Namespace) -> Request:
    """Return the request that the parsed flags make, together with their --config and --set."""
    fields = given_settings(args)
    if args.script_args:
        fields["script_args"] = [word for text in args.script_args for word in split_words(text, "--script-args")]
    fields.pop("slurm", None)  # Each pair overrides one key, and leaves the config's other Slurm settings.
    return make_request(fields, args.config, [*(args.set or []), *(f"slurm.{pair}" for pair in args.slurm or [])])


def _add_settings(group: argparse._ArgumentGroup, section: HelpSection) -> None:
    """Add the flags that the request's fields declare for a section, with the main flags first.

    Each defaults to None, so that a flag that was not typed does not override the config.
    """
    flags = [flag for flag in field_annotations(Request, Flag).values() if flag.section == section]
    for flag in sorted(flags, key=lambda flag: flag.name not in MAIN_FLAGS):
        if flag.is_switch:
            group.add_argument(flag.name, action="store_true", default=None, help=flag.help)
        else:
            group.add_argument(
                flag.name, type=flag.parse, metavar=flag.metavar, help=flag.help, **flag.argparse_settings
            )


def _add_matrix(group: argparse._ArgumentGroup) -> None:
    add_list = partial(group.add_argument, nargs="+", action="extend")
    _add_settings(group, "selection")
    group.add_argument("--config", type=user_path, metavar="FILE", help="a config file, in YAML, TOML or JSON")
    add_list("--set", metavar="a.b=VALUE", help="override one entry of the config")
    known = registry()
    installed = {"frameworks": list(known.backends), "variants": list(known.variants), "devices": known.devices}
    parsers = {"device": partial(device_name, other_kinds=known.devices)}
    for name, flag in AXIS_FLAGS.items():
        axis = AXES[name]
        text = axis.help.format_map({key: ", ".join(names) for key, names in installed.items()})
        add_list(flag, metavar=axis.metavar, help=text, type=parsers.get(name, axis.parse))
    _add_settings(group, "model")


def _add_workload_parameters(group: argparse._ArgumentGroup) -> None:
    """Add a flag for each parameter of a built-in backend's workloads. Its help lists the workloads that take it."""
    for parameter, (default, use_cases) in builtin_params().items():
        is_switch = isinstance(default, bool)
        group.add_argument(
            f"--{parameter}",
            action=_AppendToScriptArgs,
            dest="script_args",
            nargs="*" if is_switch else "+",
            metavar="true|false" if is_switch else "chat|completions" if parameter == "route" else "N",
            help=", ".join(use_cases),
        )


def _add_measuring(group: argparse._ArgumentGroup) -> None:
    _add_settings(group, "measuring")
    group.add_argument(
        "--prepare-only",
        action="store_true",
        help="download and convert the models, for nodes without internet; measure nothing",
    )


def _add_output(group: argparse._ArgumentGroup) -> None:
    add = group.add_argument
    add_output_dir(group)
    _add_settings(group, "output")
    add("--resume", metavar="RUN", help="finish an interrupted run: a run file, a run id or `last`")
    add("--json", action="store_true", help="print the run, or with --dry-run the plan, as JSON")
    add("--dry-run", action="store_true", help="show the plan; download and write nothing")
    add("--plots", nargs="?", const="png", choices=["png", "svg"], help="also save the charts, and the samples as CSV")
    add("--report", metavar="RUN", help="write a stored run's reports and plots again")
    add("--dashboard", action="store_true", help="open the history in a browser")
    add("--doctor", action="store_true", help="show which runtimes work on which devices, and how to fix the rest")
    add("--list-benchmarks", action="store_true", help="show the workloads, models and presets")


def _add_housekeeping(group: argparse._ArgumentGroup) -> None:
    add = group.add_argument
    add("--list-runs", action="store_true", help="show the stored runs")
    add("--delete-run", nargs="+", action="extend", metavar="RUN", help="delete a run's files and its history lines")
    add("--cache", action="store_true", help="show where the cache is, and how much space each model takes")
    add("--clean-cache", action="store_true", help="empty the cache, or the part of it for --model")
    add("--yes", action="store_true", help="delete without asking")


class _AppendToScriptArgs(argparse.Action):
    """Treats `--seq_len 16 64` as `--script-args "--seq_len 16 64"`."""

    def __call__(self, parser: object, namespace: argparse.Namespace, values: Any, flag: str | None = None) -> None:
        namespace.script_args = [*(namespace.script_args or []), join_words([*self.option_strings, *values])]


class _ShortHelp(argparse.Action):
    """Prints a help that explains the main flags and only names the others."""

    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
        for group in parser._action_groups[2:]:  # The first two groups are argparse's own.
            others = [action for action in group._group_actions if action.option_strings[0] not in MAIN_FLAGS]
            for action in others:
                action.help = argparse.SUPPRESS
            names = " ".join(action.option_strings[0] for action in others)
            group.description = textwrap.fill(names, shutil.get_terminal_size().columns - 4, break_on_hyphens=False)
        parser.print_help()
        parser.exit()

"""The command line of benchmark.py."""

import argparse
import os
import shutil
import textwrap
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import Any

from veribench import __version__
from veribench.core.common.arguments import (
    Parser,
    count,
    device_name,
    non_negative_number,
    percentage,
    positive_int,
    positive_number,
)
from veribench.core.common.files import user_path
from veribench.core.schema.axes import AXES, AXIS_FLAGS
from veribench.utils.config import registry
from veribench.utils.options.merge import make_request
from veribench.utils.options.request import Request, Slurm
from veribench.utils.options.script_args import join, split_words

# MERGED: A --help that fits a screen, and --help-all for every flag's meaning.


class _ShortHelp(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
        for group in parser._action_groups[2:]:  # after argparse's own two
            rest = [action for action in group._group_actions if action.option_strings[0] not in self.const]
            for action in rest:
                action.help = argparse.SUPPRESS
            names = " ".join(action.option_strings[0] for action in rest)
            group.description = textwrap.fill(names, shutil.get_terminal_size().columns - 4, break_on_hyphens=False)
        parser.print_help()
        parser.exit()


def add_short_help(parser: argparse.ArgumentParser, explained: Sequence[str]) -> None:
    parser.add_argument(
        "-h", "--help", action=_ShortHelp, nargs=0, const=explained, dest=argparse.SUPPRESS, help="this summary"
    )
    parser.add_argument("--help-all", action="help", help="explain every flag")


EXAMPLES = """examples:
  %(prog)s --preset quick
  %(prog)s --framework pytorch onnx --model resnet18 resnet50 --precision fp32 --batch_size 1 4
  %(prog)s --model my-classifier/ --data val/ --precision fp32 int8 --export ship/
  %(prog)s --server http://127.0.0.1:8000 --find-capacity --budget ttft_p95_ms=500

exit: 0 fine, 1 a cell failed or nothing may be exported, 2 bad usage or input,
      3 every cell was skipped, 130 interrupted"""
# --help explains these, and only names the rest.
EXPLAINED = (
    *("--preset", "--model", "--framework", "--precision", "--batch_size", "--device", "--script"),
    *("--data", "--export", "--settle", "--budget", "--server", "--dry-run", "--dashboard", "--doctor"),
)


def default_output_dir() -> str:
    return os.environ.get("VERIBENCH_RESULTS") or "benchmark_results"


def add_output_dir(parser: argparse._ActionsContainer) -> None:
    parser.add_argument(
        "--output-dir",
        type=user_path,
        default=default_output_dir(),
        metavar="DIR",
        help="where run files and the history are (default: VERIBENCH_RESULTS, or benchmark_results)",
    )


def build_parser(prog: str | None = None) -> Parser:
    parser = Parser(
        prog,
        usage="%(prog)s [--preset NAME | --model MODEL ... | --script FILE.py] [options]",
        description="Measure how fast models run here, with each answer checked.",
        epilog=EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        passthrough_flags=["--script-args"],
        add_help=False,
    )
    parser.add_argument("--version", action="version", version=f"veribench {__version__}")
    _add_matrix(parser.add_argument_group("matrix (each axis takes several values)"))
    _add_parameters(parser.add_argument_group("the workloads' parameters (also taken in --script-args)"))
    _add_quality(parser.add_argument_group("quality on your own data"))
    _add_measuring(parser.add_argument_group("measuring"))
    _add_servers(parser.add_argument_group("servers (Ollama's is at OLLAMA_HOST)"))
    _add_output(parser.add_argument_group("output"))
    _add_housekeeping(parser.add_argument_group("housekeeping"))
    add_short_help(parser, EXPLAINED)
    return parser


def _add_matrix(group: argparse._ArgumentGroup) -> None:
    several = partial(group.add_argument, nargs="+", action="extend")
    group.add_argument("--preset", metavar="NAME", help="quick, default or full")
    group.add_argument("--config", type=user_path, metavar="FILE", help="YAML, TOML or JSON")
    several("--set", metavar="a.b=VALUE", help="override one entry of the config")
    several("--script", metavar="FILE.py", help="a benchmark of your own")
    known = registry()
    installed = {"frameworks": list(known.backends), "variants": list(known.variants), "devices": known.devices}
    parsers = {"device": partial(device_name, other_kinds=known.devices)}
    for name, flag in AXIS_FLAGS.items():
        axis = AXES[name]
        text = axis.help.format_map({key: ", ".join(names) for key, names in installed.items()})
        several(flag, metavar=axis.metavar, help=text, type=parsers.get(name, axis.parse))
    several("--shape", metavar="SHAPE", help="the inputs of your own model: [NAME=]B,3,224,224[:TYPE]")
    group.add_argument("--batch-axis", type=_batch_axis, metavar="N|none", help="where its inputs have their batch")
    group.add_argument(
        "--architecture", metavar="NAME", help="for a file of weights: a torchvision or timm name, or module:callable"
    )
    group.add_argument("--script-args", action="append", metavar='"..."', help="flags for the workload or script")
    group.add_argument("--downloads", metavar="WHAT", help="all (the default), hub or none; also VERIBENCH_DOWNLOADS")


def _batch_axis(text: str) -> int | str:
    return "none" if text.lower() == "none" else count(text)


class _Parameter(argparse.Action):
    def __call__(self, parser: object, namespace: argparse.Namespace, value: Any, flag: str | None = None) -> None:
        words = self.option_strings if value == [] else [*self.option_strings, value]
        namespace.script_args = [*(namespace.script_args or []), join(list(words))]


def _add_parameters(group: argparse._ArgumentGroup) -> None:
    users: defaultdict[tuple[str, bool], dict[str, None]] = defaultdict(dict)
    for name, workload in registry().workloads.items():
        for framework in workload.frameworks:
            # A plugin's parameter might have the name of one of our flags.
            if not (workload.distribution or registry().backends[framework].distribution):
                for parameter, default in workload.params_on(framework).items():
                    users[parameter, isinstance(default, bool)][name] = None
    for (parameter, is_a_switch), names in users.items():
        group.add_argument(
            f"--{parameter}",
            action=_Parameter,
            dest="script_args",
            nargs=0 if is_a_switch else None,
            metavar="chat|completions" if parameter == "route" else "N",
            help=", ".join(names),
        )


def _add_quality(group: argparse._ArgumentGroup) -> None:
    add = group.add_argument
    add("--data", metavar="PATH", help="a folder of pictures, audio or Parquet shards; a .txt, a table or an .npz")
    roles = "a table's columns for text, text_pair, file, label and transcript"
    add("--columns", nargs="+", action="extend", metavar="ROLE=NAME", help=roles)
    add("--max-samples", type=positive_int, metavar="N", help="score a seeded sample of this size (default 2000)")
    add("--calibration", metavar="PATH", help="data for static int8 (default: a part of --data that is not scored)")
    add("--max-quality-loss", type=non_negative_number, metavar="POINTS", help="more than this is a FAIL (default 1)")
    add("--reference", metavar="MODEL", help="rank the other models against this one, in speed and quality")
    add("--export", metavar="DIR", help="write the winner there, ready to ship; also with --report")


def _add_measuring(group: argparse._ArgumentGroup) -> None:
    add = group.add_argument
    add("--rounds", type=positive_int, metavar="N", help="fresh processes for each cell (default 3)")
    add("--warmup", type=count, metavar="N", help="default: until the timings settle")
    add("--iterations", type=positive_int, metavar="N", help="samples a round (default: bounded by time)")
    add("--min-time", type=positive_number, metavar="S", help="seconds of samples a round (default 1; 3 with --power)")
    add("--timeout", type=positive_number, metavar="S", help="seconds that a round may take (default 600)")
    add(
        "--prepare-timeout",
        type=positive_number,
        metavar="S",
        help="for downloads and exports (default 7200)",
    )
    add("--budget", nargs="+", action="extend", metavar="METRIC=LIMIT", help="a cell past it is a FAIL")
    add(
        "--settle",
        nargs="?",
        const=True,
        type=positive_number,
        metavar="SECONDS",
        help="decide a lead that is too close to call, in live pairs",
    )
    add("--parity-bound", type=positive_number, metavar="ERROR", help="relative error allowed against fp32")
    switch = partial(add, action="store_true", default=None)
    switch("--power", help="also measure watts and joules, where there is a sensor")
    switch("--profile", help="add an untimed pass that saves a trace and the costliest operators")
    switch("--skip-vram-check", help="try cells that seem too large for the memory or the disk")
    switch("--trust-code", help="let a model file run code as it loads")
    add("--isolation", metavar="HOW", help="auto (the default), fork or spawn")
    add("--executor", metavar="WHERE", help="local (the default) or slurm")
    add("--slurm", nargs="+", action="extend", metavar="KEY=VALUE", help=", ".join(Slurm.model_fields))
    add("--prepare-only", action="store_true", help="download and export, for nodes without internet; measure nothing")
    add("--python", metavar="PATH", help="measure in another Python environment")


def _add_servers(group: argparse._ArgumentGroup) -> None:
    add = group.add_argument
    add("--server", metavar="URL", help="load an OpenAI-compatible server; its key goes in VERIBENCH_API_KEY")
    switch = partial(add, action="store_true", default=None)
    switch("--find-capacity", help="search for the most users within the --budget, up to any --concurrency")
    add("--max-error-percent", type=percentage, metavar="N", help="more failed requests are a FAIL (default 1)")
    add("--request-timeout", type=positive_number, metavar="S", help="for one request of a load (default 300)")
    switch("--no-known-answers", help="for a model that knows no general facts; lowers the check level")
    add("--pull", action="store_true", default=None, help="let Ollama pull the models that it lacks")
    add("--llama-server", metavar="PATH", help="default: VERIBENCH_LLAMA_SERVER, or llama-server on PATH")
    add(
        "--comfyui",
        metavar="URL|DIR",
        help="a server, or a checkout to start (default: VERIBENCH_COMFYUI, or port 8188)",
    )


def _add_output(group: argparse._ArgumentGroup) -> None:
    add = group.add_argument
    add_output_dir(group)
    add("--tag", help="a name by which to find the run again")
    add("--machine-name", metavar="NAME", help="what to call this machine; also VERIBENCH_MACHINE_NAME")
    add(
        "--max-latency-ms",
        type=positive_number,
        metavar="MS",
        help="choose the best among cells whose median is within this",
    )
    add("--resume", metavar="RUN", help="measure what a run has left: a run file, a run id or `last`")
    add("--json", action="store_true", help="print the run, or with --dry-run the plan, as JSON")
    add("--dry-run", action="store_true", help="show the plan; download and write nothing")
    add("--plots", nargs="?", const="png", choices=["png", "svg"], help="also save the charts, and the samples as CSV")
    add("--report", metavar="RUN", help="make a stored run's reports and plots again")
    add("--dashboard", action="store_true", help="open the history in a browser")
    add("--doctor", action="store_true", help="show which runtimes compute on which devices, and how to mend the rest")
    add("--list-benchmarks", action="store_true", help="show the workloads, models and presets")


def _add_housekeeping(group: argparse._ArgumentGroup) -> None:
    add = group.add_argument
    add("--list-runs", action="store_true", help="show the stored runs")
    add(
        "--delete-run", nargs="+", action="extend", metavar="RUN", help="delete its files, and its lines in the history"
    )
    add("--cache", action="store_true", help="show where the cache is, and what each model takes")
    add("--clean-cache", action="store_true", help="empty the cache, or the part of it for --model")
    add("--yes", action="store_true", help="delete without asking")


def given(args: argparse.Namespace) -> dict[str, object]:
    """The flags that describe a request and were really typed."""
    return {name: value for name, value in vars(args).items() if name in Request.model_fields and value is not None}


def request_from(args: argparse.Namespace) -> Request:
    fields = given(args)
    if args.script_args:
        fields["script_args"] = [word for text in args.script_args for word in split_words(text, "--script-args")]
    fields.pop("slurm", None)
    return make_request(fields, args.config, [*(args.set or []), *(f"slurm.{pair}" for pair in args.slurm or [])])

"""The flags of a benchmark script, and their conversion to and from a spec."""

import argparse
import os
from pathlib import Path
from typing import get_args

from veribench.core.common.arguments import Parser, device_name, non_negative_int, positive_int, positive_number
from veribench.core.common.precision import PRECISIONS
from veribench.core.schema import Downloads, Spec, Weights

# These flags are named as in the spec. A worker gets them too, so `self.args` is the same however a script starts.
SPEC_FLAGS = ("model", "precision", "device", "batch_size", "threads", "weights", "warmup", "iterations")


def build_base_parser(title: str) -> argparse.ArgumentParser:
    """Return a parser with the flags that every benchmark takes. Flags that you add to it arrive in `self.args`."""
    parser = Parser(description=title)
    add = parser.add_argument
    add("--model", help="a name, hub id or path")
    add("--precision", default="fp32", help=", ".join(PRECISIONS))
    add("--device", type=_parse_device, default="auto", help="cpu, mps or cuda:N (default: the best one)")
    add("--batch_size", type=positive_int, default=1)
    add("--threads", type=positive_int)
    add("--weights", choices=get_args(Weights), default="pretrained")
    add("--downloads", choices=get_args(Downloads), default=os.environ.get("VERIBENCH_DOWNLOADS") or "all")
    add("--warmup", type=non_negative_int, help="default: until the timings settle")
    add("--iterations", type=positive_int, help="default: as many as fit in --min-time")
    add("--min-time", type=positive_number, default=1.0, metavar="SECONDS")
    add("--power", action="store_true", help="also measure watts and joules")
    add("--trust-code", action="store_true", help="let a model file run code as it loads")
    return parser


def _parse_device(text: str) -> str:
    """Return the standard spelling of a known device, and any other unchanged, for planning or the harness to judge."""
    try:
        return device_name(text)
    except argparse.ArgumentTypeError:
        return text


def script_arguments(spec: Spec) -> list[str]:
    """Return the command-line arguments with which a worker runs the cell's script."""
    values = {name: getattr(spec, name) for name in SPEC_FLAGS} | {"model": spec.source or None}
    return [f"--{name}={value}" for name, value in values.items() if value is not None] + spec.script_args


def spec_from_args(args: argparse.Namespace, script: str) -> Spec:
    """Return the spec of a single round, from the arguments of a script that was run directly."""
    fields = {name: getattr(args, name) for name in SPEC_FLAGS}
    fields["model"] = args.model or Path(script).stem
    return Spec(
        **fields,
        source=args.model or "",
        downloads=args.downloads,
        min_time_s=args.min_time,
        power=args.power,
        trust_code=args.trust_code,
        rounds=1,
    )

"""Shows the history in a browser: `python dashboard.py`, or `streamlit run dashboard.py`."""

import argparse
import sys
from collections.abc import Sequence

from veribench.core.common.arguments import Parser, positive_int
from veribench.core.common.files import user_path
from veribench.utils.commands.exit_handling import run_command
from veribench.utils.dashboard.launch import launch
from veribench.utils.options.flags import default_output_dir


def build_parser() -> argparse.ArgumentParser:
    """Return the parser of dashboard.py's flags."""
    parser = Parser(description="Open the dashboard. Only this machine can reach it.")
    parser.add_argument(
        "--output-dir",
        nargs="+",
        type=user_path,
        default=[user_path(default_output_dir())],
        metavar="DIR",
        help="result folders or history files, to be merged (default: VERIBENCH_RESULTS, or benchmark_results)",
    )
    parser.add_argument("--port", type=positive_int, help="default: the first free one from 8501")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Serve the dashboard until it is stopped, and return the exit code."""

    def command() -> int:
        args = build_parser().parse_args(argv)
        return launch(args.output_dir, args.port)

    return run_command(command)


if __name__ == "__main__":
    if "streamlit" not in sys.modules:
        sys.exit(main())
    # Streamlit is running this file, so draw the page.
    from veribench.utils.dashboard.app import show

    show(build_parser().parse_known_args()[0].output_dir)

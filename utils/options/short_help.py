"""A --help that fits a screen, and --help-all for every flag's meaning."""

import argparse
import shutil
import textwrap
from collections.abc import Sequence
from typing import Any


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

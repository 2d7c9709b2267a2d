"""Helpers that read and run an export as the person who receives it would."""

import stat
import subprocess
import sys
import textwrap
from pathlib import Path

from veribench import api


def card_of(folder):
    return Path(folder, "README.md").read_text(encoding="utf-8")


def run_the_card(folder, then="print([each.shape for each in outputs])"):
    lines = textwrap.dedent(card_of(folder).partition("From inside this folder:")[2].partition("\n## ")[0])
    # Collecting garbage while torch is imported, and again on the way out, would add two seconds.
    program = f"import gc; gc.disable()\n{lines}\n{then}\ngc.freeze()"
    ran = subprocess.run([sys.executable, "-c", program], cwd=folder, capture_output=True, text=True)
    assert not ran.returncode, ran.stderr
    return ran.stdout.strip()


def assert_portable(folder, *places):
    for file in Path(folder).iterdir():
        assert stat.S_IMODE(file.stat().st_mode) & 0o044 == 0o044
        for place in (Path.cwd(), Path(sys.prefix), Path(api.__file__).parent, *places):
            assert str(place).encode() not in file.read_bytes(), (file, place)


def shapes_of(values):
    return {each.name: [dim.dim_param or dim.dim_value for dim in each.type.tensor_type.shape.dim] for each in values}

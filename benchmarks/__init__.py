"""The built-in backends and workloads."""

import sys
from pathlib import Path

# Python puts the folder of a worker that runs alone first on the path. It is removed, since our kernels.py would be
# mistaken for the package of that name that transformers looks for.
if sys.path and Path(__file__).resolve().parent in Path(sys.path[0]).resolve().parents:
    del sys.path[0]

"""The built-in back ends and their workloads."""

import sys
from pathlib import Path

# A workload run alone has its own folder first on the path, where our kernels.py would pass for the
# package of that name that transformers looks for.
if sys.path and Path(__file__).resolve().parent in Path(sys.path[0]).resolve().parents:
    del sys.path[0]

"""What every built-in benchmark shares.

Only a process that measures imports this, and before any runtime. A worker has been given these settings already;
a workload that runs alone gets here those that it has not set itself.
"""

import os

from veribench.core.process.environment import runtime_settings

os.environ.update(runtime_settings() | os.environ)

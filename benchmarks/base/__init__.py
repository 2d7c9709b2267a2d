"""What every built-in benchmark shares.

Only a process that measures imports this package, and it does so before any runtime. Importing it sets the runtimes'
environment variables for a workload that runs alone, unless they are set already. A worker has them from its parent.
"""

import os

from veribench.core.process.environment import runtime_settings

os.environ.update(runtime_settings() | os.environ)

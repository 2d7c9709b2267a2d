"""How often --tune ends in `kept`, among 30 simulated candidates that each lose 1.02 points with a limit of 1.

python tests/speed/tuning_errors.py
"""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))

from simulated_lab import accuracy, agreement, falsely_kept_share, rare_failures

SEARCHES = 1000

if __name__ == "__main__":
    for measure in (accuracy, agreement, rare_failures):
        wrongly, rightly = falsely_kept_share(measure, SEARCHES), falsely_kept_share(measure, 100, points=0.2)
        print(
            f"{measure.__name__}: {wrongly:.1%} kept (target: at most 5%), and {rightly:.0%} if each loses 0.2 points"
        )

"""The decisions of --tune: what to measure next, what to drop, and what has won. A `Lab` does the measuring."""

"""Pure functions that turn measurements into metrics, verdicts and rankings."""

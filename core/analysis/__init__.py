"""Pure functions from measurements to figures and verdicts."""

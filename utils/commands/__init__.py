"""What the commands do: run, resume, compare in live pairs, export, diagnose and clean up."""

"""What the commands do: run, resume, compare live, export, diagnose and clean up."""

"""What a workload is built from: the `Task` base class, its parts, and the step that prepares it. Start at task.py."""

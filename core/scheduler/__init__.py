"""The parent process: it starts workers and schedules rounds, live pairs and capacity searches."""

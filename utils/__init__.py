"""What the parent process does around a measurement: options, planning, storage, reports and commands."""

"""What a run looks like in a terminal and in files."""

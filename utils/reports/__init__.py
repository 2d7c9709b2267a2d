"""Present runs and comparisons in the terminal and as Markdown, HTML, CSV and image files."""

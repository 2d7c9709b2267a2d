"""The schema, the harness, and the code that runs cells and analyses their results."""

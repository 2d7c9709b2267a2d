"""The contract, the harness, and the machinery that runs and judges cells."""

"""One module for each workload: its model, inputs, answer check, quality measure and export lines."""

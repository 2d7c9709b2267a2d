"""One module for each workload, with its model, inputs, answer check, quality measure and export lines.

Each is a subclass of `Task`, from ../task/task.py. photo.py, forward_checks.py and forward_probes.py are their helpers.
"""

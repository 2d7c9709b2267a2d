"""The worker process: it loads a model, times it, checks its answer and reads the sensors."""

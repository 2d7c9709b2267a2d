"""The untimed pass over many samples, which tells how right a model is."""

"""The untimed pass over a user's data that measures a model's quality."""

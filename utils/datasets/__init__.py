"""Read a user's data in its many formats, draw a fixed sample from it, and match its labels to classes."""

"""A user's data: its formats, a seeded draw from it, and its labels."""

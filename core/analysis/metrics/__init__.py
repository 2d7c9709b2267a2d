"""Derives a result's metrics from its rounds, and checks them against the user's budgets."""

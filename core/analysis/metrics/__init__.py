"""Derives a result's metrics from its rounds, and holds them to budgets."""

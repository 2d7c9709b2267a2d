"""Carrying out a plan, and storing what it measures."""

"""Draws conclusions about a whole set from its p-values, and adapts scores to the set. Works on arrays only."""

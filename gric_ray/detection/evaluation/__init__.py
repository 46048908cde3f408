"""Metrics, and the papers' experiments."""

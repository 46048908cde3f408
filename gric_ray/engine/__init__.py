"""Runs the stages of a job on Ray. No other package imports Ray; each stage takes immutable values as its input."""

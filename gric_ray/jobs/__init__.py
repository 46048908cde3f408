"""Puts the stages in order for `run`, `score`, `embed` and `audit`. `job.py` is the place to start reading."""

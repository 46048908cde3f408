"""Puts the stages in order for `run`, `score` and `embed`. `job.py` is the place to start reading."""

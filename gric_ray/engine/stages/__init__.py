"""Implements the distributed stages of a job: list, encode, score and audit."""

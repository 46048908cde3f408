"""Measures how well detectors perform, and compares them with published results."""

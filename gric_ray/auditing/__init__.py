"""Finds outliers, wrong labels, duplicates and bad pictures in a collection that has no trusted set."""

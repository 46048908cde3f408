"""Finds outliers, wrong labels, duplicates and bad pictures in a collection with no trusted set. Works on arrays only."""

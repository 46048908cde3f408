"""Turns what a user names into images, labels and embeddings."""

"""Reads, decodes and embeds images with a Ray Data pipeline and a pool of actors."""

"""Chooses the images that an export lists, and copies them."""

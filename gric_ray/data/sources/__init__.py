"""Finds the images in a folder, archive, table or list, divides them into shards, and reads their bytes."""

"""Assigns the kept images to splits, and remembers the assignment so that later images do not move earlier ones."""

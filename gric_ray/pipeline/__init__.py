"""The one layer that knows Ray. `job.py` runs the stages in order; each other file is one of them."""

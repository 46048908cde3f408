"""The jobs: `run`, `score`, `embed` and `audit`. Each is a function that takes its steps over one `JobContext`."""

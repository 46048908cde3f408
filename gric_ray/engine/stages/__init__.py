"""The distributed steps that a job is made of: list, encode, score and audit."""

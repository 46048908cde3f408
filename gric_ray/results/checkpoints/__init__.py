"""The stored embeddings and error rows of a set, from which an interrupted or repeated job resumes."""

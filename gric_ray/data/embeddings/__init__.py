"""Embeddings in Parquet: their columns, the record of their model, and reading them in batches."""

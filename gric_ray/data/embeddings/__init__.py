"""Reads embeddings from Parquet in batches, and describes their columns and the model that made them."""

"""Reading and writing, local or through fsspec: files, the output folder, embeddings and detectors."""

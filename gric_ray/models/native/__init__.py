"""CLIP's and SigLIP's towers as plain arrays, and the fastest ways to run them on a CPU. Imports no transformers."""

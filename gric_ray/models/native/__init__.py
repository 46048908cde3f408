"""Our own implementation of CLIP's and SigLIP's towers, for speed on a CPU. Imports no transformers."""

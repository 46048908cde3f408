"""The Ray Data plan that reads, decodes and embeds images on a pool of actors."""

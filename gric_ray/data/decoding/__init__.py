"""Decodes the bytes of an image file into the uint8 pixels that a model expects."""

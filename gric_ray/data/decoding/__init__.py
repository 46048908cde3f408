"""From the bytes of an image file to the uint8 pixels that a model expects."""

"""Provides the text that zero-shot detectors need: class names, superclasses, prompts and negative words."""

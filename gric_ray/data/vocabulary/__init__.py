"""Class names, superclasses, prompts and negative words."""

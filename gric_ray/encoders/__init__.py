"""Models: finding a checkpoint, describing it, and running its image and text towers. Imports no Ray."""

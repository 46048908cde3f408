"""Finds faults in a detection data set's boxes, from their geometry and from the images' patch features.

Boxes are (n, 4) arrays of left, top, right and bottom, as shares of the image. docs/boxes.md explains the method.
"""

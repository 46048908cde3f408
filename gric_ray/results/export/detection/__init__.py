"""`--format yolo`, `coco` and `voc`: writes a detection data set's boxes in any of the three, whatever its own."""

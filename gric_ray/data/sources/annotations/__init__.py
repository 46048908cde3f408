"""Reads the files that label loose images: COCO, YOLO, Pascal VOC and Hugging Face metadata."""

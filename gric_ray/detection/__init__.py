"""Out-of-distribution detection on embeddings: fitting, scoring, calibration and metrics. Needs no Ray or model."""

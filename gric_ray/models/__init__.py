"""Finds and describes model checkpoints, and runs their image and text towers. Imports no Ray."""

import os

# ONNX Runtime sends telemetry, and keeps a device id in the home folder, unless this is set before its import.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

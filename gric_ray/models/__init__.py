"""Models: finding a checkpoint, describing it, and running its image and text towers. Imports no Ray."""

import os

# ONNX Runtime reports to its maker, and keeps a device id in the home folder, unless this is set before its import.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

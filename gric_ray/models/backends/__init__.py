"""Runs any vision model, through ONNX Runtime or PyTorch."""

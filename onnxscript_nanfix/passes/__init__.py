"""Passes over an ONNX model. Nothing here knows of torch."""

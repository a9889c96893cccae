"""The three commands on ONNX files that others have published."""

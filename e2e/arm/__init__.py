"""ONNX Runtime's own build for aarch64, under an emulator."""

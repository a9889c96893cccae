"""Single ONNX nodes and exports on real runtimes: ONNX Runtime, OpenVINO and TVM."""

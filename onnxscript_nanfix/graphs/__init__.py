"""Reading and retyping ONNX graphs, in ways that `onnx_ir` has no pass for."""

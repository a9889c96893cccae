"""CUDA and TensorRT without a GPU: an imitation, stand-in libraries, and the parser's rules."""

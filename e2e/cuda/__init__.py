"""What can be learnt of CUDA and TensorRT without a GPU."""

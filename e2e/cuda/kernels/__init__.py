"""The CUDA provider's kernels, as far as they answer otherwise than the CPU provider's."""

from e2e.cuda.kernels import elementwise, indexing, layers, reductions
from e2e.cuda.kernels.call import KERNELS, Call

__all__ = ["KERNELS", "Call", "elementwise", "indexing", "layers", "reductions"]

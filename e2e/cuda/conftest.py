import pytest

from e2e.cuda import imitation
from onnxscript_nanfix.runtimes.onnxruntime import CUDA, OnnxRuntime


@pytest.fixture
def cuda(provider):
    """The CUDA provider where it is under test, and otherwise its imitation."""
    if provider == CUDA:
        yield OnnxRuntime(CUDA)
    else:
        with imitation.imitating():
            yield OnnxRuntime(CUDA)

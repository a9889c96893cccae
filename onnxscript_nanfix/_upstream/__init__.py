"""The private names of onnxscript, and what torch's exporter leaves in a file.

The private names of torch are in `capture/`.
"""

from onnxscript_nanfix._upstream.metadata import *  # noqa: F403
from onnxscript_nanfix._upstream.rewriting import *  # noqa: F403
from onnxscript_nanfix._upstream.versions import *  # noqa: F403

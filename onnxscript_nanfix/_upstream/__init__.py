"""Every use of a private torch or onnxscript name, and nothing else.

Imports stand inside the functions, so that the parts of the package that need no torch load none.
"""

from onnxscript_nanfix._upstream.exporting import *  # noqa: F403
from onnxscript_nanfix._upstream.programs import *  # noqa: F403
from onnxscript_nanfix._upstream.rewriting import *  # noqa: F403
from onnxscript_nanfix._upstream.shape_rules import *  # noqa: F403
from onnxscript_nanfix._upstream.values import *  # noqa: F403
from onnxscript_nanfix._upstream.versions import *  # noqa: F403

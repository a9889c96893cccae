import sys

from onnxscript_nanfix.cli import main

sys.exit(main())

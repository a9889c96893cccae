import subprocess
import sys

import onnxscript_nanfix as nanfix


def test_list_prints_every_fix_and_overload():
    command = [sys.executable, "-m", "onnxscript_nanfix", "list"]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    for fix in nanfix.fixes():
        assert fix.summary in output
        assert ", ".join(fix.overloads) in output

"""Build libraries on which ONNX Runtime's real CUDA provider starts without a GPU.

It then places and fuses nodes, and picks their kernels, as for an A100. It computes nothing.
Give it the provider's library and a folder for LD_LIBRARY_PATH. It needs gcc and binutils.
"""

import re
import subprocess
import sys
from pathlib import Path

_DRIVER, _CUDNN = "libcuda.so.1", "libcudnn.so.9"
_HEAD = """#include <stdlib.h>
#include <string.h>
static long handle(void **result) { *result = calloc(1, 256); return 0; }
static long number(int *result, int value) { *result = value; return 0; }
"""
# The positions are those of `cudaDeviceProp` in CUDA 13, counted in ints.
_PROPERTIES = {73: 4, 74: 49152, 77: 32, 80: 1024, 81: 1024, 82: 1024, 83: 64, 84: 2**31 - 1}
_PROPERTIES |= {85: 65535, 86: 65535, 90: 8, 96: 108}
# By `cudaDeviceAttr`: the warp, the multiprocessors, and the compute capability.
_ATTRIBUTES = {10: 32, 16: 108, 75: 8, 76: 0}
# By a pattern of names. Any other function succeeds and does nothing.
_BODIES = {
    r"cuda(Malloc|MallocHost|HostAlloc)": (
        "(void **p, size_t n) { return posix_memalign(p, 512, n); }"
    ),
    r"cudaFree(Host)?": "(void *p) { free(p); return 0; }",
    r"cudaMemcpy(Async)?": "(void *to, void *from, size_t n) { memmove(to, from, n); return 0; }",
    r"cuda(Stream|Event)Create\w*|cublas(Lt)?Create(_v2)?|cudnnCreate\w*": (
        "(void **p) { return handle(p); }"
    ),
    r"\w+GetError(String|Name)": '(void) { return (long)"a stand-in"; }',
    r"cudaGetDevice": "(int *p) { return number(p, 0); }",
    r"cudaGetDeviceCount": "(int *p) { return number(p, 1); }",
    r"cuda(Driver|Runtime)GetVersion": "(int *p) { return number(p, 13000); }",
    r"cudaStreamIsCapturing|cublasGetMathMode": "(void *_, int *p) { return number(p, 0); }",
    r"cudnnGetVersion": "(void) { return 91500; }",
    r"cudaMemGetInfo": "(size_t *left, size_t *all) { *left = *all = 1ul << 34; return 0; }",
    r"__cudaRegisterFatBinary": "(void) { return (long)calloc(1, 8); }",
    r"cudaDeviceGetAttribute": "(int *p, int which) { switch (which) { "
    + "".join(f"case {key}: return number(p, {value}); " for key, value in _ATTRIBUTES.items())
    + "} return number(p, 1024); }",
    r"cudaGetDeviceProperties": "(int *p) { memset(p, 0, 700); "
    + "".join(f"p[{position}] = {value}; " for position, value in _PROPERTIES.items())
    + "return 0; }",
}


def wanted(provider):
    """By library, the functions that the provider takes from it."""
    headers = subprocess.check_output(["readelf", "--dynamic", provider], text=True)
    found = {library: set() for library in (_CUDNN, *re.findall(r"\[(libcu\S+)\]", headers))}
    listing = subprocess.check_output(["nm", "--dynamic", "--undefined-only", provider], text=True)
    for name, library in re.findall(r"(\w+)@(libcu\S+)", listing):
        found[library].add(name)
    found[_DRIVER].update(re.findall(r" (cu[A-Z]\w+)$", listing, re.MULTILINE))
    # It looks these up by name once it runs.
    names = re.findall(rb"\0(cudnn[A-Z]\w+)(?=\0)", provider.read_bytes())
    found[_CUDNN].update(map(bytes.decode, names))
    return found


def definition(name):
    bodies = (body for pattern, body in _BODIES.items() if re.fullmatch(pattern, name))
    return f"long {name}{next(bodies, '(void) { return 0; }')}\n"


def build(provider, folder):
    folder.mkdir(parents=True, exist_ok=True)
    for library, names in wanted(provider).items():
        (versions := folder / f"{library}.map").write_text(f"{library} {{ global: *; }};")
        command = ["gcc", "-shared", "-fPIC", "-x", "c", "-", "-o", folder / library]
        command += [f"-Wl,-soname,{library}", f"-Wl,--version-script={versions}"]
        source = _HEAD + "".join(map(definition, sorted(names)))
        subprocess.run(command, input=source, text=True, check=True)


if __name__ == "__main__":
    build(*map(Path, sys.argv[1:]))

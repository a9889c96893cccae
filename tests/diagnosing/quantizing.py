"""A detection head, and ONNX Runtime's quantizer. The benchmark uses them too."""

import json

import numpy as np
import onnx
from onnxruntime import quantization

from tests.models import noise, parsed


def head():
    model = parsed(
        """g(float[1,8,6,6] x) => (float[1,36,7] y) {
        [stem] s = Conv<pads=[1,1,1,1]>(x, w, b)  [act] f = Relu(s)
        [pool] m = MaxPool<kernel_shape=[3,3], pads=[1,1,1,1]>(f)  [mix] g = Add(f, m)
        [box] p = Conv(g, w_box)  [unit] u = Sigmoid(p)  [pixels] boxes = Mul(u, side)
        [cls] c = Conv(g, w_cls)  [score] scores = Sigmoid(c)
        [join] j = Concat<axis=1>(boxes, scores)
        [flat] r = Reshape(j, shape)  [last] y = Transpose<perm=[0,2,1]>(r) }""",
        w=noise(16, 8, 3, 3) / 8,
        b=noise(16) / 8,
        w_box=noise(4, 16, 1, 1) / 8,
        w_cls=noise(3, 16, 1, 1) / 8,
        side=np.float32(640),
        shape=np.int64([1, 7, 36]),
    )
    return model, [{"x": noise(1, 8, 6, 6, seed=seed)} for seed in range(4)]


class Reader(quantization.CalibrationDataReader):
    def __init__(self, inputs):
        self.inputs = iter(inputs)

    def get_next(self):
        return next(self.inputs, None)


def quantized(folder, model, inputs, form, **options):
    paths = folder / "float.onnx", folder / "int8.onnx"
    onnx.save(model, paths[0])
    if form == "dynamic":
        quantization.quantize_dynamic(*paths, **options)
    else:
        kind = {"activation_type": quantization.QuantType.QUInt8}
        quantization.quantize_static(*paths, Reader(inputs), form, **kind, **options)
    return onnx.load(paths[1])


def excluded(report):
    (finding,) = report.findings
    return json.loads(finding.fix.removeprefix("nodes_to_exclude="))

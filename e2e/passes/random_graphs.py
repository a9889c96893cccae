"""Random graphs over the operators that have a rule for their range, and edge inputs for them."""

import numpy as np
import onnx
from hypothesis import strategies as st
from onnx import helper, numpy_helper

from e2e.contract import INF, NAN

SIDE = 4
SHAPE = (1, SIDE, SIDE)
_UNARY = """Abs Neg Sign Floor Ceil Round Relu Reciprocal LeakyRelu Exp Sqrt Cosh Sigmoid Tanh Erf
    Sinh Asinh Atan Softplus Softsign Elu Celu Selu Log Asin Acos Acosh Atanh Sin Cos HardSigmoid
    Gelu Mish HardSwish ThresholdedRelu Softmax LogSoftmax Trilu Identity""".split()
_BINARY = "Add Sub Mul Div Max Min Sum MatMul Pow".split()
_REDUCTIONS = "ReduceMax ReduceMin ReduceSum ReduceMean ReduceL1 ReduceL2 ReduceSumSquare".split()
_COMPARISONS = "Less Greater LessOrEqual GreaterOrEqual Equal".split()


def numbers(dtype, *, finite=False):
    info = np.finfo(dtype)
    sizes = [0, info.smallest_subnormal, info.tiny, 1e-3, 0.5, 1, 2, 3, 30, 1000]
    sizes += [info.max**0.5, info.max / 2, info.max] + [INF] * (not finite)
    return st.sampled_from([*sizes, *(-float(each) for each in sizes)] + [NAN] * (not finite))


def arrays(draw, elements, shape, dtype):
    """Of a few distinct values, so that rows of equal elements are common."""
    pool = np.array(draw(st.lists(elements, min_size=1, max_size=3)), dtype)
    return pool[np.random.default_rng(draw(st.integers(0, 99))).integers(len(pool), size=shape)]


class Builder:
    """Every value in `pool` has the shape `SHAPE`."""

    def __init__(self, draw, dtype):
        self.draw, self.dtype, self.nodes, self.weights = draw, dtype, [], []
        self.kind = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        self.pool = ["x", self.node("Cast", "i", to=self.kind)]
        self.pool.append(self.node("Gather", self.weight(3, SIDE), "ids"))

    def node(self, op_type, *inputs, **attributes):
        self.nodes.append(helper.make_node(op_type, inputs, [f"v{len(self.nodes)}"], **attributes))
        return self.nodes[-1].output[0]

    def constant(self, array):
        self.weights.append(numpy_helper.from_array(np.asarray(array), f"w{len(self.weights)}"))
        return self.weights[-1].name

    def weight(self, *shape):
        ordinary = st.sampled_from([-2, -0.5, 0, 1e-3, 0.25, 1, 2, 3])
        elements = self.draw(st.sampled_from([ordinary, ordinary, numbers(self.dtype)]))
        return self.constant(arrays(self.draw, elements, shape, self.dtype))

    def pick(self, choices=None):
        return self.draw(st.sampled_from(choices or self.pool[::-1]))

    def whole(self, name):
        return self.node("Expand", name, self.constant(SHAPE))

    def unary(self, x):
        return self.node(self.pick(_UNARY), x)

    def binary(self, x):
        return self.node(self.pick(_BINARY), *self.draw(st.permutations([x, self.pick()])))

    def with_constant(self, x):
        return self.node(self.pick([*_BINARY[:6], "Pow", "PRelu", "Clip"]), x, self.weight())

    def reduction(self, x):
        return self.whole(self.node(self.pick(_REDUCTIONS), x, self.constant([-1])))

    def choice(self, x):
        other = self.pick([self.pick(), self.weight()])
        test = self.pick(["IsNaN", "IsInf", *_COMPARISONS])
        condition = self.node(test, *([x] if test.startswith("Is") else [x, other]))
        return self.node("Where", condition, *self.draw(st.permutations([x, other])))

    def layer(self, x):
        window = {"kernel_shape": [3], "pads": [1, 1]}
        op_type, shapes, attributes = self.pick(
            [
                ("Conv", [(SIDE, SIDE, 3), (SIDE,)], window),
                ("MatMul", [(SIDE, SIDE)], {}),
                ("MaxPool", [], window),
                ("AveragePool", [], window),
                ("LayerNormalization", [(SIDE,)] * 2, {}),
                ("InstanceNormalization", [(SIDE,)] * 2, {}),
                ("BatchNormalization", [(SIDE,)] * 4, {}),
            ]
        )
        return self.node(op_type, x, *(self.weight(*each) for each in shapes), **attributes)

    def rms_norm(self, x):
        mean = self.node("ReduceMean", self.node("Mul", x, x), self.constant([-1]))
        return self.node("Div", x, self.node("Sqrt", self.node("Add", mean, self.weight())))

    def attention(self, x):
        return self.node("MatMul", self.node("Softmax", x, axis=-1), self.pick())

    def gate(self, x):
        return self.node("Mul", self.node(self.pick(["Erf", "Sigmoid", "Tanh"]), x), x)

    def conversion(self, x):
        through = self.pick([onnx.TensorProto.INT8, onnx.TensorProto.BOOL, onnx.TensorProto.INT32])
        return self.node("Cast", self.node("Cast", x, to=through), to=self.kind)

    def model(self, outputs):
        info = helper.make_tensor_value_info
        inputs = [info("x", self.kind, SHAPE), info("i", onnx.TensorProto.INT8, SHAPE)]
        inputs.append(info("ids", onnx.TensorProto.INT64, SHAPE[:2]))
        results = [info(name, self.kind, SHAPE) for name in outputs]
        graph = helper.make_graph(self.nodes, "random", inputs, results, self.weights)
        return helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 20)])


_STEPS = "unary unary binary with_constant with_constant reduction choice layer".split()
_STEPS += "rms_norm attention gate conversion".split()


@st.composite
def cases(draw, dtype):
    """A model that gives all its main values, and some inputs."""
    builder = Builder(draw, dtype)
    for _ in range(draw(st.integers(2, 8))):
        builder.pool.append(getattr(builder, builder.pick(_STEPS))(builder.pick()))
    feeds = [
        {
            "x": arrays(draw, numbers(dtype), SHAPE, dtype),
            "i": arrays(draw, st.sampled_from([-128, -1, 0, 1, 127]), SHAPE, "int8"),
            "ids": arrays(draw, st.integers(0, 2), SHAPE[:2], "int64"),
        }
        for _ in range(3)
    ]
    return builder.model(builder.pool[1:]), feeds

"""What TensorRT's parser refuses. It was read, and not run.

The sources are docs/operators.md of onnx-tensorrt 10.15, and its onnxOpCheckers.cpp.
"""

import onnx_ir as ir

from e2e.cuda.graphs import typed

TOP_K_BELOW = 3840
_ABSENT = """AffineGrid Bernoulli BitCast BitShift BitwiseAnd BitwiseNot BitwiseOr BitwiseXor
    CenterCropPad Col2Im Compress ConcatFromSequence ConvInteger CumProd DFT Det
    DynamicQuantizeLinear MatMulInteger MaxRoiPool MaxUnpool MelWeightMatrix Multinomial
    NegativeLogLikelihoodLoss Optional OptionalGetElement OptionalHasElement QLinearConv
    QLinearMatMul SequenceAt SequenceConstruct SequenceEmpty SequenceErase SequenceInsert
    SequenceLength SequenceMap SoftmaxCrossEntropyLoss SplitToSequence Swish Unique""".split()
_MOVING = """Cast CastLike Concat Constant ConstantOfShape Expand EyeLike Flatten Gather
    GatherElements GatherND Identity If Loop OneHot Reshape ReverseSequence Shape Size Slice Split
    Squeeze Tile Transpose Trilu Unsqueeze Where""".split()
_WITH_INTEGERS = """Abs Add ArgMax ArgMin Clip DepthToSpace Div Equal Greater GreaterOrEqual IsNaN
    Less LessOrEqual Max Mean Min Mod Mul Neg Pad Pow Range ReduceL1 ReduceL2 ReduceMax ReduceMean
    ReduceMin ReduceProd ReduceSum ReduceSumSquare Relu ScatterElements ScatterND Sign SpaceToDepth
    Sub Sum TopK""".split()
# It narrows float64 to float32.
_FLOATS = {"FLOAT", "FLOAT16", "BFLOAT16", "DOUBLE"}
_ONE_OUTPUT = ("BatchNormalization", "LayerNormalization", "MaxPool")


def _dtypes(op_type):
    if op_type in ("And", "Not", "Or", "Xor"):
        return {"BOOL"}
    if op_type in _MOVING:
        return _FLOATS | {"INT32", "INT64", "BOOL"}
    if op_type == "DequantizeLinear":
        return {"INT8"}
    return _FLOATS | ({"INT32", "INT64"} if op_type in _WITH_INTEGERS else set())


def _is_constant(value):
    return value is None or ir.convenience.get_const_tensor(value) is not None


def _refusals(node):
    op_type, attributes = node.op_type, node.attributes
    operand, second = (*node.inputs[op_type == "Where" :], None, None)[:2]
    if op_type in _ABSENT:
        yield op_type
    elif operand and operand.dtype and operand.dtype.name not in _dtypes(op_type):
        yield f"{op_type} in {operand.dtype.name}"
    if op_type in _ONE_OUTPUT and any(each.name for each in node.outputs[1:]):
        yield f"a second output of {op_type}"
    if op_type.endswith("Pool") and set(attributes.get_ints("dilations", [1])) != {1}:
        yield f"dilations in {op_type}"
    if op_type.startswith(("Reduce", "CumSum", "Squeeze", "Unsqueeze")) and not _is_constant(
        second
    ):
        yield f"computed axes in {op_type}"
    if op_type == "ScatterND" and attributes.get_string("reduction", "none") != "none":
        yield "a reduction in ScatterND"
    k = ir.convenience.get_const_tensor(second) if op_type == "TopK" else None
    if k is not None and k.numpy().item() >= TOP_K_BELOW:
        yield "a large k in TopK"
    if op_type == "TopK" and not attributes.get_int("sorted", 1):
        yield "an unsorted TopK"
    if op_type == "Resize" and attributes.get_int("antialias", 0):
        yield "antialiasing in Resize"


def refusals(model):
    return {each for node in typed(model).graph.all_nodes() for each in _refusals(node)}


def narrowed(model):
    """The nodes that make a float64."""
    nodes = typed(model).graph.all_nodes()
    return [n for n in nodes if any(value.dtype == ir.DataType.DOUBLE for value in n.outputs)]

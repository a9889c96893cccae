"""Random graphs with subgraphs, faults to plant in them, and rewrites that keep them sound."""

import itertools

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

from onnxscript_nanfix.files import protos

ROWS, WIDTH = 6, 16
SWAPS = {
    **{"Tanh": "Softsign", "Sigmoid": "HardSigmoid", "Relu": "Elu", "Erf": "Tanh", "Sin": "Atan"},
    **{"Add": "Sub", "Mul": "Max", "Softmax": "Hardmax"},
    **{"Round": "Floor", "LessOrEqual": "Less"},
}


def info(name, shape=(ROWS, WIDTH), dtype=onnx.TensorProto.FLOAT):
    return helper.make_tensor_value_info(name, dtype, shape)


class Builder:
    """Every node that it lists in `sites` runs, and its result reaches the output."""

    def __init__(self, seed):
        self.random, self.weights, self.sites = np.random.default_rng(seed), [], []
        self._numbers = itertools.count()

    def name(self, stem):
        return f"{stem}_{next(self._numbers)}"

    def weight(self, array):
        self.weights.append(numpy_helper.from_array(np.asarray(array), self.name("w")))
        return self.weights[-1].name

    def noise(self, *shape, scale=1.0):
        return self.weight(np.float32(self.random.normal(0, scale, shape)))

    def op(self, nodes, op_type, *inputs, **attributes):
        name = self.name(op_type)
        nodes.append(helper.make_node(op_type, inputs, [f"{name}_out"], name, **attributes))
        if op_type in (*SWAPS, "MatMul", "LayerNormalization"):
            self.sites.append(name)
        return nodes[-1].output[0]

    def block(self, nodes, x, depth):
        kind = self.random.choice(["dense", "gate", "norm", "softmax", "control", "steps"])
        if kind == "steps":
            # Of the input, since after an inexact node a step may rightly go either way.
            steps = self.op(nodes, "Round", "x")
            is_low = self.op(nodes, "LessOrEqual", steps, self.weight(np.float32(0)))
            return self.op(nodes, "Add", x, self.op(nodes, "Where", is_low, steps, "x"))
        if kind == "control" and depth < 2:
            return self.control(nodes, x, depth + 1)
        if kind == "norm":
            return self.op(nodes, "LayerNormalization", x, self.weight(np.ones(WIDTH, "float32")))
        h = self.op(nodes, "MatMul", x, self.noise(WIDTH, WIDTH, scale=WIDTH**-0.5))
        h = self.op(nodes, "Add", h, self.noise(WIDTH))
        if kind == "gate":
            h = self.op(nodes, "Mul", self.op(nodes, "Sigmoid", h), x)
        elif kind == "softmax":
            h = self.op(nodes, "Softmax", h)
        else:
            h = self.op(nodes, str(self.random.choice(["Tanh", "Relu", "Erf", "Sin"])), h)
        return self.op(nodes, "Add", x, h)

    def blocks(self, x, count, depth):
        nodes = []
        for _ in range(count):
            x = self.block(nodes, x, depth)
        return nodes, x

    def control(self, nodes, x, depth):
        kind, state = self.random.choice(["If", "Loop", "Scan"]), self.name("state")
        inner, y = self.blocks(x if kind == "If" else state, 2, depth)
        if kind == "If":
            other = helper.make_node("Neg", [x], [self.name("negated")], self.name("Neg"))
            branches = {
                "then_branch": helper.make_graph(inner, "then", [], [info(y)]),
                "else_branch": helper.make_graph([other], "else", [], [info(other.output[0])]),
            }
            return self.op(nodes, "If", "flag", **branches)
        if kind == "Scan":
            step = self.name("step")
            y = self.op(inner, "Add", y, step)
            body = helper.make_graph(inner, "scan", [info(state), info(step, [WIDTH])], [info(y)])
            return self.op(nodes, "Scan", x, self.noise(2, WIDTH), body=body, num_scan_inputs=1)
        flag = info(self.name("goes_on"), [], onnx.TensorProto.BOOL)
        again = info(self.op(inner, "Identity", flag.name), [], onnx.TensorProto.BOOL)
        inputs = [info(self.name("i"), [], onnx.TensorProto.INT64), flag, info(state)]
        body = helper.make_graph(inner, "loop", inputs, [again, info(y)])
        return self.op(nodes, "Loop", self.weight(np.int64(2)), "flag", x, body=body)


def random_model(seed, blocks=6, depth=0):
    """A model, an input, and the names of the nodes at which a fault can be planted."""
    builder = Builder(seed)
    nodes, y = builder.blocks("x", blocks, depth)
    inputs = [info("x"), info("flag", [], onnx.TensorProto.BOOL)]
    graph = helper.make_graph(nodes, "g", inputs, [info(y)], builder.weights)
    model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 18)])
    x = np.float32(builder.random.normal(size=(ROWS, WIDTH)))
    return model, {"x": x, "flag": np.array(True)}, builder.sites


def copy_of(model):
    return onnx.load_from_string(model.SerializeToString())


def planted(model, name, kind):
    """A copy in which that node is swapped for another, or its result is scaled or saturated."""
    model = copy_of(model)
    for body in protos.bodies([model.graph]):
        for position, node in enumerate(body.node):
            if node.name != name:
                continue
            if node.op_type in SWAPS and (kind == "swapped" or node.op_type == "LessOrEqual"):
                node.op_type = SWAPS[node.op_type]
                return model
            op_type, value = ("Min", 0.1) if kind == "saturated" else ("Mul", 1.05)
            constant = helper.make_node("Constant", [], [f"{name}_k"], value_float=value)
            inner = f"{name}_inner"
            after = helper.make_node(op_type, [inner, f"{name}_k"], node.output, f"{name}_after")
            node.output[0] = inner
            body.node.insert(position + 1, constant)
            body.node.insert(position + 2, after)
            return model
    return model


def renamed(model):
    """With other names for all nodes and values, but for the inputs and outputs."""
    model = copy_of(model)
    kept = {each.name for each in (*model.graph.input, *model.graph.output)}

    def new(name):
        return name if name in kept or not name else name[::-1]

    for body in protos.bodies([model.graph]):
        for each in (*body.input, *body.output, *body.initializer, *body.value_info):
            each.name = new(each.name)
        for node in body.node:
            node.name = new(node.name)
            node.input[:], node.output[:] = map(new, node.input), map(new, node.output)
    return model


def optimized(model, folder):
    """As ONNX Runtime's optimizer leaves it, with its own fused operators."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath, options.log_severity_level = str(folder / "fused.onnx"), 4
    onnxruntime.InferenceSession(model.SerializeToString(), options)
    return onnx.load(options.optimized_model_filepath)


def on_onnx_runtime(model, feeds):
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feeds)

"""Repaired models on ONNX Runtime."""

import warnings

import numpy as np
import onnx
import onnx.parser
import onnx_ir as ir
import pytest

import onnxscript_nanfix as nanfix
from e2e.contract import INF, NAN
from e2e.guards.nodes import probes_of, symptoms
from e2e.harness import load
from onnxscript_nanfix.guards._declaration import GUARDS
from onnxscript_nanfix.runtimes.onnxruntime import OnnxRuntime

TARGETS = ["onnxruntime", "portable"]


def repaired(model, target="onnxruntime"):
    """Repair, and check what holds of every repair."""
    before = model.SerializeToString()
    result = nanfix.repair(model, target=target)
    assert model.SerializeToString() == before
    onnx.checker.check_model(result, full_check=True)
    assert nanfix.repair(result, target=target) == result
    is_converted = model.opset_import[0].version < 11
    for part in ("opset_import", "metadata_props", "ir_version")[is_converted:]:
        assert getattr(result, part) == getattr(model, part)
    for part in ("input", "output", "initializer"):
        assert getattr(result.graph, part) == getattr(model.graph, part)
    assert {node.name for node in model.graph.node} - {""} <= {n.name for n in result.graph.node}
    return result


def parse(text, opset=18):
    return onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": {opset}, "my": 1]> {text}')


def test_a_repair_for_onnxruntime_can_be_made_portable():
    model = repaired(repaired(probes_of("Clip")[0].model()), "portable")
    assert "Clip" not in {node.op_type for node in model.graph.node}
    assert repaired(model) == model


@pytest.mark.parametrize(
    ("text", "target"),
    [
        ("g(int64[3] x) => (int64[1] y) { a = Sign(x) y = ReduceMax(a) }", "portable"),
        ("g(float[3] x) => (float[3] y) <float b = {1}> { y = Clip(x, b, b) }", "onnxruntime"),
    ],
)
def test_sound_nodes_stay_untouched(text, target):
    assert repaired(parse(text), target) == parse(text)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("noop", [0, 1])
@pytest.mark.parametrize("axes", [[], [0, -1]], ids=str)
def test_axes_given_at_run_time(provider, target, noop, axes):
    text = "g(float[a,b,c] x, int64[n] axes) => (float[d,e,f] y)"
    model = parse(f"{text} {{ y = ReduceMax<noop_with_empty_axes={noop}>(x, axes) }}")
    x = probes_of("ReduceMax")[0].feeds[-1]["x1"]
    (y,) = load(repaired(model, target), provider)([x, np.array(axes, "int64")])
    np.testing.assert_array_equal(
        y, x if noop and not axes else x.max(tuple(axes) or None, keepdims=True)
    )


def test_softmax_before_opset_13_spans_the_later_axes(provider):
    model = parse("g(float[2,2,2] x) => (float[2,2,2] y) { y = Softmax(x) }", 11)
    x = np.zeros((2, 2, 2), "float32")
    x[1, 1, 1] = NAN
    (y,) = load(repaired(model, "portable"), provider)([x])
    np.testing.assert_array_equal(y.reshape(2, 4), [[0.25] * 4, [NAN] * 4])


def test_max_pool_indices(provider):
    model = parse(
        "g(float[1,1,6] x) => (float[1,1,3] y, int64[1,1,3] i)"
        "{ y, i = MaxPool<kernel_shape=[2], strides=[2]>(x) }"
    )
    y, i = load(repaired(model), provider)([np.float32([[[1, NAN, -INF, -INF, 1, 2]]])])
    np.testing.assert_array_equal(y.ravel(), [NAN, -INF, 2])
    np.testing.assert_array_equal(i.ravel(), [1, 2, 5])


def test_subgraphs_without_value_info(provider):
    model = parse("""
        g(float[3] x, bool c) => (float y) {
            n = Neg(x)
            y = If(c) <
                then_branch = t() => (float a) { m = Abs(n)  a = ReduceMax<keepdims=0>(m) },
                else_branch = e() => (float b) { b = ReduceMin<keepdims=0>(n) }>
        }""")
    run = load(repaired(model), provider)
    for condition in (True, False):
        assert np.isnan(run([np.float32([1, NAN, 2]), np.array(condition)])[0])


def test_local_functions_called_with_several_dtypes_and_attributes(provider):
    model = parse("""
        g(float[3] x, double[3] d, int64[3] i)
        => (float[3] a, float[3] b, double[3] c, int64 m, float n) {
            a = my.Outer<level=1.0>(x)
            b = my.Outer<level=2.5>(x)
            c = my.Outer<level=1.0>(d)
            m = my.Top(i)
            n = my.Top(x)
        }
        <domain: "my", opset_import: ["": 18, "my": 1]>
        Outer<level>(v) => (w) { w = my.Inner<alpha: float = @level>(v) }
        <domain: "my", opset_import: ["": 18]>
        Inner<alpha>(v) => (w) { w = ThresholdedRelu<alpha: float = @alpha>(v) }
        <domain: "my", opset_import: ["": 18]>
        Top(v) => (w) { w = ReduceMax<keepdims=0>(v) }""")
    result = repaired(model, "portable")
    assert {"Outer", "Inner", "Top"} <= {function.name for function in result.functions}
    x = np.float32([2, NAN, 3])
    outputs = load(result, provider)([x, x.astype("float64"), np.arange(3)])
    np.testing.assert_equal(outputs, [[2, 0, 3], [0, 0, 3], [2, 0, 3], 2, NAN])


def test_an_unknown_dtype_is_skipped_with_a_warning():
    model = parse("g(float[3] x) => (int64[1] y) { a = my.Mystery(x)  y = ArgMax(a) }")
    with pytest.warns(UserWarning, match="dtype .* can't be inferred"):
        assert nanfix.repair(model) == model


def test_an_ir_model_gives_an_ir_model(provider):
    node = probes_of("ReduceMax")[0]
    result = nanfix.repair(ir.from_proto(node.model()))
    assert isinstance(result, ir.Model)
    assert not symptoms(node, result, OnnxRuntime(provider))


def test_our_own_export_needs_no_repair(export):
    import torch

    model = export(lambda x: (x.amax(1), x.clamp(min=0)), torch.ones(2, 3)).program.model_proto
    assert repaired(model) == model


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (parse("g(float[3] x) => (float[3] y) { y = Relu(x) }", 6), "opset 6"),
        (
            parse("""g(float[3] x) => (float[3] y) { y = my.F(x) }
                <domain: "my", opset_import: ["my": 1]> F(v) => (w) { w = my.F(v) }"""),
            "nest more than 30",
        ),
    ],
    ids=["old", "recursive"],
)
def test_bad_models(model, message):
    with pytest.raises(ValueError, match=message):
        nanfix.repair(model)


# ONNX Runtime fails these unrepaired too, by its rounding, a short mask, or finite hidden scores.
MISSED_BY_THE_KERNEL = {
    "test_attention_4d_causal_fp16",
    "test_attention_4d_diff_heads_mask4d_padded_kv",
    "test_attention_4d_with_past_and_present_qk_matmul_bias_3d_mask_causal",
    "test_attention_4d_with_past_and_present_qk_matmul_bias_4d_mask_causal",
}


@pytest.mark.slow
@pytest.mark.parametrize("target", TARGETS)
def test_onnxs_own_node_tests_pass_after_repair(target):
    from onnx.backend.test.case.node import collect_testcases
    from onnx.reference import ReferenceEvaluator

    with warnings.catch_warnings(action="ignore"):
        cases = [
            case
            for case in collect_testcases()
            if case.model and {node.op_type for node in case.model.graph.node} & GUARDS.keys()
            if len(case.model.graph.node) == 1 and case.model.opset_import[0].version >= 7
        ]
    # Not's tests are of opset 1.
    assert {case.model.graph.node[0].op_type for case in cases} == GUARDS.keys() - {"Not"}
    tried, on_reference = 0, []
    for case in cases:
        model = repaired(case.model, target)
        if model == case.model:
            continue
        tried += 1
        try:
            load(case.model)
            run = None if case.name in MISSED_BY_THE_KERNEL else load(model)
        except Exception:
            # Only where ONNX Runtime can't load the original either.
            with pytest.raises(Exception, match="ONNXRuntimeError"):
                load(case.model)
            run = None
        if run is None:
            on_reference.append(case.name)
            names = [value.name for value in model.graph.input]

            def run(args, model=model, names=names):
                return ReferenceEvaluator(model).run(None, dict(zip(names, args, strict=True)))

        for inputs, outputs in case.data_sets:
            if case.name.startswith("test_logsoftmax_small_log_probability_float32"):
                # The kernel gives 0 for -3e-8, with or without the guard of its infinite rows.
                outputs = load(case.model)(inputs) if target == "onnxruntime" else outputs
            for actual, expected in zip(run(list(map(np.asarray, inputs))), outputs, strict=True):
                assert actual.dtype == expected.dtype, case.name
                np.testing.assert_allclose(
                    actual, expected, case.rtol, case.atol, err_msg=case.name
                )
    print(f"{target}: {tried} rewritten cases, {len(on_reference)} on ONNX's reference runtime")


@pytest.mark.parametrize("target", TARGETS)
def test_a_function_that_is_called_without_its_optional_input(provider, target):
    model = parse("""
        g(float[3] x, float low, float high) => (float[3] a, float[3] b, float[3] c) {
            a = my.Bound(x, low)  b = my.Bound(x, , high)  c = my.Bound(x, low, high) }
        <domain: "my", opset_import: ["": 18]>
        Bound(v, low, high) => (w) { w = Clip(v, low, high) }""")
    args = [np.float32([-5, NAN, 5]), np.array(-1, "float32"), np.array(1, "float32")]
    outputs = load(repaired(model, target), provider)(args)
    np.testing.assert_equal(outputs, [[-1, NAN, 5], [-5, NAN, 1], [-1, NAN, 1]])


@pytest.mark.parametrize("target", [*TARGETS, "openvino"])
@pytest.mark.parametrize("reduction", ["max", "min"])
def test_scatter_nd_keeps_a_nan(provider, target, reduction):
    model = parse(f"""g(float[3] x, int64[3,1] i, float[3] u) => (float[3] y)
        {{ y = ScatterND<reduction="{reduction}">(x, i, u) }}""")
    args = [np.float32([1, NAN, 2]), np.int64([[0], [1], [2]]), np.float32([NAN, 1, 2])]
    result = repaired(model, target)
    assert result != model
    np.testing.assert_array_equal(load(result, provider)(args)[0], [NAN, NAN, 2])

"""No default graph has what TensorRT's parser refuses, unless the stock graph has too."""

import pytest

from e2e.cuda import graphs, tensorrt

COMMON = [
    *("x.amax(-1)", "x.min(1)", "x.argmax(1)", "x.topk(2)", "x.sort()", "x.clamp(min=0)"),
    *("x.softmax(-1)", "x.log_softmax(-1)", "F.max_pool2d(x[None], 2)", "x.cumsum(-1)"),
    "F.scaled_dot_product_attention(x[None], y[None], y[None], x[:, :, :1] > 0)",
]


def harmed(pairs):
    found = {name: (tensorrt.refusals(ours), make_stock) for name, ours, make_stock in pairs}
    return {
        name: refused
        for name, (refused, make_stock) in found.items()
        if refused and (stock := make_stock()) and not tensorrt.refusals(stock)
    }


def test_bytes_are_refused():
    ((_, model, _),) = graphs.of_calls(["x.byte().amax(-1).float()"], "float32")
    assert "ReduceMax in UINT8" in tensorrt.refusals(model)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_the_operators_that_models_have(dtype):
    assert not harmed(graphs.of_calls(COMMON, dtype, (2, 4, 300)))


def test_a_mask_is_padded_as_numbers():
    ((_, model, _),) = graphs.of_calls(["F.pad(x > 0, (1, 2))"], "float32")
    assert not tensorrt.refusals(model)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", graphs.FLOATS)
@pytest.mark.parametrize("family", graphs.FAMILIES)
def test_fixes(family, dtype):
    assert not harmed(graphs.of_calls(graphs.FAMILIES[family], dtype))


@pytest.mark.thorough
@pytest.mark.parametrize("dtype", graphs.FLOATS)
def test_guards(dtype):
    assert not harmed(graphs.of_guards(dtype))


@pytest.mark.parametrize("target", ["onnxruntime", "portable"])
def test_no_whole_vocabulary_is_sorted(target):
    calls = ["x.topk(5)", "x.topk(5, largest=False)", "x.argmax(1)", "x.max(1)"]
    for _, model, _ in graphs.of_calls(calls, "float32", (2, 5000), target=target):
        assert not tensorrt.refusals(model)

"""ONNX Script's fusions and ONNX Runtime's quantizer do for our export what they do for stock's."""

import collections

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnxruntime import quantization
from onnxscript.rewriter.ort_fusions import optimize_for_ort
from torch import nn

import onnxscript_nanfix as nanfix
from e2e import contract, harness


class Hidden(nn.Module):
    def __init__(self, kind, **options):
        import transformers

        super().__init__()
        sizes = {"vocab_size": 100, "hidden_size": 64, "intermediate_size": 64, "use_cache": False}
        sizes |= {"num_hidden_layers": 2, "num_attention_heads": 4, "attn_implementation": "sdpa"}
        config = getattr(transformers, f"{kind}Config")(**sizes, **options)
        self.model = getattr(transformers, f"{kind}Model")(config)
        self.eval()

    def forward(self, ids, mask):
        return self.model(input_ids=ids, attention_mask=mask).last_hidden_state


@pytest.mark.zoo
@pytest.mark.parametrize(
    "shapes", [None, ({0: "batch", 1: "length"},) * 2], ids=["fixed", "dynamic"]
)
@pytest.mark.parametrize(
    ("kind", "options", "fused"),
    [("Bert", {}, "Attention"), ("Llama", {"num_key_value_heads": 2}, "MultiHeadAttention")],
    ids=["encoder", "grouped queries"],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_attention_is_fused_and_padded_rows_stay_right(kind, options, fused, shapes, dtype):
    torch.manual_seed(0)
    ids, mask = torch.randint(100, (3, 8)), torch.ones(3, 8).long()
    model = Hidden(kind, **options).to(dtype)
    program = harness.export_program(model, (ids, mask), "export", dynamic_shapes=shapes)
    optimize_for_ort(program.model)
    assert [node.op_type for node in program.model.graph].count(fused) == 2
    mask[1], mask[2, :3] = 0, 0
    (actual,) = harness.load(program.model_proto)([ids, mask])
    bound = 1e-5 if dtype == torch.float32 else 1e-2
    np.testing.assert_allclose(actual, contract.arrays(model(ids, mask))[0], atol=bound)


class Calibration(quantization.CalibrationDataReader):
    def __init__(self, feeds):
        self.feeds = iter(feeds)

    def get_next(self):
        return next(self.feeds, None)


@pytest.fixture
def quantized(tmp_path):
    """Of a small network: the kernels that it runs on, and its result."""
    torch.manual_seed(0)
    layers = [nn.Conv2d(3, 8, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(8, 8, 3), nn.ReLU()]
    model, x = nn.Sequential(*layers, nn.MaxPool2d(2)).eval(), harness.noise(1, 3, 16, 16)

    def run(door, fixes=None, repair_for=None, level="ORT_ENABLE_EXTENDED", **options):
        proto, path = (
            harness.export_program(model, (x,), door, fixes).model_proto,
            tmp_path / "m.onnx",
        )
        feeds = {proto.graph.input[0].name: x.numpy()}
        onnx.save(proto, path)
        quantization.quantize_static(path, path, Calibration([feeds]), **options)
        proto = nanfix.repair(onnx.load(path), target=repair_for) if repair_for else onnx.load(path)
        settings = onnxruntime.SessionOptions()
        settings.graph_optimization_level = getattr(onnxruntime.GraphOptimizationLevel, level)
        settings.optimized_model_filepath = str(path)
        (y,) = onnxruntime.InferenceSession(proto.SerializeToString(), settings).run(None, feeds)
        return collections.Counter(node.op_type for node in onnx.load(path).graph.node), y

    return run


def test_int8_kernels(quantized):
    kernels, y = quantized("stock")
    assert kernels["QLinearConv"] == 2
    # On CUDA, QuantizeLinear wraps a large input around, so the first one needs a bound.
    clipped = kernels + collections.Counter(Clip=1, Min=1)
    for target in ("onnxruntime", "portable"):
        np.testing.assert_equal(quantized("stock", repair_for=target), (clipped, y))
    np.testing.assert_equal(quantized("export", {"assume_finite": True}), (kernels, y))


def test_the_guard_of_a_pool_costs_no_accuracy_and_keeps_uint8_kernels(quantized):
    unsigned = {"activation_type": quantization.QuantType.QUInt8}
    kernels, y = quantized("export", **unsigned)
    assert kernels["QLinearConv"] == 2
    np.testing.assert_equal(y, quantized("stock", **unsigned)[1])
    # Unfused, since stock's QLinearConv saturates on a processor without VNNI.
    ours, stocks = quantized("export")[1], quantized("stock", level="ORT_DISABLE_ALL")[1]
    np.testing.assert_allclose(ours, stocks, atol=y.max() / 255)


class Positions(nn.Module):
    """A softmax with its guard, on a grid whose size is divided and then branched on."""

    def __init__(self):
        super().__init__()
        self.patches = nn.Conv2d(3, 4, 3, stride=2, padding=1)

    def forward(self, x):
        y = self.patches(x)
        y = torch.cat([y, y.new_ones(y.shape[0], 1, *y.shape[2:])], 1).flatten(2)
        y = (y @ y.mT).softmax(-1) @ y
        return y.sin() if x.shape[2] == 8 else y * 2


@pytest.mark.parametrize("shapes", [None, ({0: "n", 2: "h", 3: "w"},)], ids=["fixed", "dynamic"])
def test_the_quantizers_preparation_takes_guards_and_branches(tmp_path, shapes):
    model, x = Positions().eval(), harness.noise(2, 3, 8, 6)
    program = harness.export_program(model, (x,), "export", dynamic_shapes=shapes)
    quantization.quant_pre_process(program.model_proto, tmp_path / "prepared.onnx")
    run = harness.load(onnx.load(tmp_path / "prepared.onnx"))
    for given in [x, harness.noise(1, 3, 11, 5)] if shapes else [x]:
        contract.assert_close(run([given])[0], contract.arrays(model(given))[0], 1e-4, 1e-4)

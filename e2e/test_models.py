"""Pretrained models on padded batches."""

import numpy as np
import onnx
import pytest
import torch

import onnxscript_nanfix as nanfix
from e2e.harness import load, noise
from e2e.pretrained import (
    GPT2,
    MINILM,
    Hidden,
    dinov2,
    resnet,
    text_example,
    tokens,
    with_dynamic_shapes,
)

pytestmark = pytest.mark.models


@pytest.mark.parametrize("door", ["table", "export", "stock"])
@pytest.mark.parametrize("name", [MINILM, GPT2])
def test_left_padding_and_an_all_padding_row(export, name, door):
    exported = export(Hidden(name), *text_example(), door=door, dynamic=True)

    ids, mask = tokens(3, 12), torch.ones(3, 12, dtype=torch.int64)
    mask[1, :5] = mask[2] = 0
    expected = exported.model(ids, mask).detach().numpy()
    errors = [
        np.abs(exported.run(ids, mask, optimizer=level)[0] - expected).max()
        for level in exported.sessions
    ]
    print(f"{name} through {door}: largest error {max(errors):.2g}")
    assert [error <= 1e-3 for error in errors] == [door != "stock"] * len(errors)


@torch.no_grad()
def test_dinov2_at_other_resolutions_than_its_own(provider):
    model = dinov2()
    axes = ({0: "batch", 2: "height", 3: "width"},)
    program = nanfix.export(model, (noise(1, 3, 518, 518),), dynamic_shapes=axes, verbose=False)
    weights = sum(each.const_value.size for each in program.model.graph.initializers.values())
    assert weights < 1.05 * sum(each.numel() for each in model.parameters())
    run = load(program.model_proto, provider)
    for shape in ((1, 3, 518, 518), (2, 3, 224, 224), (1, 3, 225, 301), (1, 3, 14, 700)):
        x = noise(*shape)
        np.testing.assert_allclose(run((x,))[0], model(x), 0, 2e-3)


def test_check_finds_the_masked_row_in_stock_minilm():
    model = Hidden(MINILM).eval()
    stock = torch.onnx.export(model, text_example(), verbose=False)
    (finding,) = nanfix.check(model, text_example(), onnx_model=stock).findings
    assert (finding.op, finding.fix) == ("aten.scaled_dot_product_attention.default", "attention")
    assert "all-padding row" in finding.input


@pytest.mark.parametrize("name", [MINILM, GPT2, "resnet-50", "decoding step"])
def test_check_has_no_finding_on_our_export(name):
    for dtype in (torch.float32, torch.float16):
        model, args, shapes = with_dynamic_shapes(name, dtype)
        report = nanfix.check(model, args, dynamic_shapes=shapes)
        print(f"{dtype}: {report}")
        assert report.ok
        assert len(report.shapes) > 3


def same_after_repair(model, args):
    expected = load(model)(args)
    for target in ("onnxruntime", "portable"):
        repaired = nanfix.repair(model, target=target)
        onnx.checker.check_model(repaired, full_check=True)
        (actual,) = load(repaired)(args)
        print(f"{target}: largest difference {np.abs(actual - expected[0]).max():.2g}")
        np.testing.assert_allclose(actual, expected[0], rtol=0, atol=1e-4)
    assert repaired != model


def test_repair_keeps_a_published_file():
    from huggingface_hub import hf_hub_download

    model = onnx.load(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
    ids, mask = text_example()
    same_after_repair(model, (ids, mask, mask * 0))


@pytest.mark.filterwarnings("ignore")
def test_repair_keeps_a_torchscript_resnet(tmp_path):
    model, args = resnet()
    torch.onnx.export(model, args, tmp_path / "m.onnx", dynamo=False, opset_version=13)
    same_after_repair(onnx.load(tmp_path / "m.onnx"), args)


def test_dynamic_quantization_works_on_our_export(tmp_path):
    from onnxruntime.quantization import quantize_dynamic

    model, (ids, mask) = Hidden(MINILM).eval(), text_example()
    nanfix.export(model, (ids, mask), tmp_path / "m.onnx", verbose=False)
    quantize_dynamic(tmp_path / "m.onnx", tmp_path / "q.onnx")
    quantized = onnx.load(tmp_path / "q.onnx")
    assert "MatMulInteger" in {node.op_type for node in quantized.graph.node}
    mask[1] = 0
    (actual,) = load(quantized)((ids, mask))
    similarity = torch.cosine_similarity(
        torch.from_numpy(actual).flatten(1), model(ids, mask).flatten(1)
    )
    print(f"cosine similarity with eager: {similarity.tolist()}")
    assert similarity.min() > 0.9

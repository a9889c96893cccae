"""Whole models with random weights and a dynamic height and width, at four sizes."""

import runpy
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import onnxscript_nanfix as nanfix
from e2e import contract, harness
from e2e.harness import noise

torchvision, timm = pytest.importorskip("torchvision"), pytest.importorskip("timm")
pytestmark = pytest.mark.vision
SIZES = ((128, 160), (150, 100), (203, 131), (96, 257))
SMALL = {"min_size": 128, "max_size": 224}
DETECTORS = {
    "fasterrcnn_resnet50_fpn": SMALL
    | {"box_detections_per_img": 12, "rpn_post_nms_top_n_test": 50},
    "maskrcnn_resnet50_fpn": SMALL | {"box_detections_per_img": 12, "rpn_post_nms_top_n_test": 50},
    "retinanet_resnet50_fpn": SMALL | {"detections_per_img": 12},
    "fcos_resnet50_fpn": SMALL | {"detections_per_img": 12},
    "ssdlite320_mobilenet_v3_large": {"detections_per_img": 12},
    "fasterrcnn_mobilenet_v3_large_320_fpn": {"box_detections_per_img": 12},
    "ssd300_vgg16": {"detections_per_img": 12, "num_classes": 7},
}
CLASSIFIERS = """swin_t convnext_tiny densenet121 efficientnet_v2_s googlenet regnet_y_400mf
    shufflenet_v2_x0_5 squeezenet1_1 deeplabv3_mobilenet_v3_large lraspp_mobilenet_v3_large
    fcn_resnet50""".split()
OF_TIMM = """mobilevit_xxs tf_efficientnet_b0 tf_mobilenetv3_small_075 edgenext_xx_small pvt_v2_b0
    poolformer_s12 ghostnet_050 efficientvit_b0 xcit_nano_12_p16_224""".split()


def image(size, seed=0):
    """Smooth, as a photograph is. Noise would magnify the rounding of a resize's coordinates."""
    coarse = noise(1, 3, 9, 9, seed=seed).sigmoid()
    return F.interpolate(coarse, size, mode="bicubic")[0].clamp(0, 1)


@torch.no_grad()
def settled(model, call):
    """With the statistics of real activations, and weak residual branches, as after training."""
    model.eval()
    for name, module in model.named_modules():
        if isinstance(module, nn.BatchNorm2d):
            module.train().momentum = 1.0
            module.eps = 1e-2 if name.endswith("bn3") else module.eps
            module.weight.mul_(0.2 if name.endswith("bn3") else 1)
    call(model)
    return model.eval()


def exported(model, example, axes):
    with warnings.catch_warnings(record=True) as caught, torch.no_grad():
        warnings.simplefilter("always")
        program = nanfix.export(model, (example,), dynamic_shapes=(axes,), verbose=False)
    said = [str(each.message) for each in caught if each.category is UserWarning]
    return harness.load(program.model_proto), said


def detector(name):
    torch.manual_seed(0)
    model = torchvision.models.get_model(name, weights_backbone=None, **DETECTORS[name])
    images = torch.stack([image((160, 160), seed) for seed in range(4)])
    settled(model, lambda _: model.backbone(model.transform(list(images))[0].tensors))
    # Untrained scores differ by no more than rounding, and lie below the threshold.
    for path, weight in model.named_parameters():
        if path.endswith(("cls_score.weight", "cls_logits.weight")):
            weight.data.normal_(std=2 if "retinanet" in name else 0.05)
    return model


def check_detections(run, model, x):
    with torch.no_grad():
        (expected,) = model([x])
    for name, actual in zip(expected, run([x]), strict=True):
        bound = {"boxes": 0.02, "masks": 1e-3}.get(name, 1e-4)
        contract.assert_close(actual, expected[name].numpy(), 0, bound)
    return len(expected["boxes"])


@pytest.mark.parametrize("name", DETECTORS)
def test_a_detector(name):
    model = detector(name)
    run, said = exported(model, [image(SIZES[0])], [{1: "height", 2: "width"}])
    assert all(check_detections(run, model, image(size, size[1])) for size in SIZES)
    # No score is above a threshold, so there is not even a proposal.
    assert not check_detections(run, model, torch.full((3, *SIZES[2]), torch.nan))
    assert not said


def test_an_example_without_boxes():
    model = detector("fasterrcnn_mobilenet_v3_large_320_fpn")
    run, _ = exported(model, [torch.full((3, *SIZES[0]), torch.nan)], [{1: "height", 2: "width"}])
    assert check_detections(run, model, image(SIZES[1], SIZES[1][1]))


@pytest.mark.parametrize("name", [*CLASSIFIERS, *OF_TIMM])
def test_a_classifier_or_a_segmenter(name):
    torch.manual_seed(0)
    if name in OF_TIMM:
        model = timm.create_model(name)
    else:
        is_segmenter = name in torchvision.models.list_models(torchvision.models.segmentation)
        model = torchvision.models.get_model(
            name, **{"weights_backbone": None} if is_segmenter else {}
        )
    settled(model, lambda _: model(torch.stack([image(SIZES[0], seed) for seed in range(8)])))
    run, _ = exported(model, image(SIZES[0])[None], {2: "height", 3: "width"})
    for size in SIZES:
        with torch.no_grad():
            (expected,) = contract.arrays(model(x := image(size, size[1])[None]))
        contract.assert_close(run([x])[0], expected, 0, 1e-3 * np.abs(expected).max())


def test_graphs_of_any_number_after_attention(file):
    layers = pytest.importorskip("torch_geometric.nn")

    class Pooled(nn.Module):
        def __init__(self):
            super().__init__()
            self.attention = layers.GATConv(4, 8, heads=2)

        def forward(self, *args):
            x, edges, batch = args
            return layers.global_mean_pool(self.attention(x, edges), batch)

    def graphs(nodes, count):
        edges = (noise(2, 3 * nodes) * 1000).long() % nodes
        return noise(nodes, 4), edges, torch.arange(nodes) * count // nodes

    exported = file(Pooled().eval(), *graphs(10, 2), axes=({0: "n"}, {1: "e"}, {0: "n"}))
    exported.check(*graphs(33, 5))


def test_the_example(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(Path(__file__).parents[2] / "examples/detect.py"), run_name="__main__")
    lines = [each for each in capsys.readouterr().out.splitlines() if "boxes" in each]
    assert len(lines) == 2

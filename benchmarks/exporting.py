"""The CPU time of an export with a dynamic height and width, each in a fresh process."""

import functools
import logging
import statistics
import subprocess
import sys
import time
import warnings

import diffusers
import timm
import torch
import torchvision
import transformers

import onnxscript_nanfix as nanfix
from e2e import pages

ROUNDS = 3


class Calling(torch.nn.Module):
    def __init__(self, model, call):
        super().__init__()
        self.model, self.call = model, call

    def forward(self, image):
        return self.call(self.model, image)[0]


def vit():
    config = transformers.ViTConfig(hidden_size=192, num_attention_heads=3, intermediate_size=768)
    return Calling(transformers.ViTModel(config), lambda m, x: m(x, interpolate_pos_encoding=True))


def unet():
    model = diffusers.UNet2DConditionModel(
        in_channels=3,
        block_out_channels=(32, 64, 64),
        layers_per_block=1,
        down_block_types=("CrossAttnDownBlock2D", "CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D", "CrossAttnUpBlock2D"),
        cross_attention_dim=32,
    )
    return Calling(model, lambda m, x: m(x, x.new_ones(1), x.new_ones(1, 7, 32)))


# With the example's size, and the goal.
MODELS = {
    "MobileNetV3, large": (torchvision.models.mobilenet_v3_large, (224, 256), 0.7),
    "ResNet-50": (torchvision.models.resnet50, (224, 256), 0.7),
    "tf_efficientnet_b0": (
        functools.partial(timm.create_model, "tf_efficientnet_b0"),
        (224, 256),
        0.5,
    ),
    "A ViT that resizes its positions": (vit, (224, 256), 2),
    "A UNet of diffusers": (unet, (32, 32), 2),
    "swin_t": (torchvision.models.swin_t, (224, 256), 2),
}


def export_once(name, door):
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    make, size, _ = MODELS[name]
    model, x, start = make().eval(), torch.rand(1, 3, *size), time.process_time()
    # Each loads its modules inside the timed part.
    export = nanfix.export if door == "export" else torch.onnx.export
    with torch.no_grad():
        export(model, (x,), dynamic_shapes=({2: "height", 3: "width"},), verbose=False)
    print(time.process_time() - start)


def seconds(name, door):
    code = f"from benchmarks.exporting import export_once; export_once({name!r}, {door!r})"
    return float(subprocess.check_output([sys.executable, "-c", code], text=True).split()[-1])


def row(name):
    pairs = [(seconds(name, "stock"), seconds(name, "export"))]
    # An export of a minute varies little.
    while len(pairs) < ROUNDS and sum(pairs[0]) < 60:
        pairs.append((seconds(name, "stock"), seconds(name, "export")))
    stock, ours = map(statistics.median, zip(*pairs, strict=True))
    return [name, f"{stock:.1f}", f"{ours:.1f}", f"{ours / stock:.2f}", MODELS[name][2]]


def main():
    table = pages.table(["Model", "Stock, s", "`export()`, s", "Ratio", "Goal"], map(row, MODELS))
    where = f"Measured on {pages.hardware()}, with torch {torch.__version__.partition('+')[0]}."
    pages.write_section("performance.md", "images", f"{table}\n\n{where}")


if __name__ == "__main__":
    main()

"""The models that were timed on an H100, and the zoo at full width. Their weights are random."""

import dataclasses
import functools
import itertools
from collections.abc import Callable

import torch
from torch import nn

from e2e import pretrained
from e2e.programs import test_zoo as zoo

LAYERS = 4
TEXT = ({0: "batch", 1: "length"},) * 2
BATCH = ({0: "batch"},)


@dataclasses.dataclass(frozen=True)
class Subject:
    model: nn.Module
    # From a dtype and some sizes to the arguments.
    inputs: Callable
    example: tuple[int, ...]
    axes: tuple
    # The sizes that are timed, by the name of their row.
    rows: dict[str, tuple[int, ...]]


def _wrapped(name, kind, sizes=None, **own):
    return zoo.Wrapped(name, kind, zoo.config_of(name, sizes or {}, own))


def _text(_dtype, batch, length):
    return pretrained.text_example(batch, length)


def _floats(*shape):
    return lambda dtype, batch: (torch.randn(batch, *shape).to(dtype),)


def bert():
    model = _wrapped("bert", "encoder", num_hidden_layers=LAYERS)
    rows = {
        f"BERT, {batch}x{length}": (batch, length)
        for batch, length in ((16, 512), (16, 301), (1, 128))
    }
    return Subject(model, _text, (2, 8), TEXT, rows)


def vit():
    model = _wrapped("vit", "vision", num_hidden_layers=LAYERS)
    return Subject(model, _floats(3, 224, 224), (2,), BATCH, {"ViT, 32 images": (32,)})


def whisper():
    model = _wrapped("whisper", "audio")
    return Subject(model, _floats(80, 3000), (2,), BATCH, {"Whisper's encoder, 8 clips": (8,)})


def _decoder(model, rows):
    with torch.no_grad():
        cache = model(*pretrained.text_example(1, 2)[:1])[1]

    def inputs(dtype, batch, new, past):
        def noise(x):
            return torch.randn(batch, x.shape[1], past, x.shape[3]).to(dtype)

        mask = torch.ones(batch, past + new, dtype=torch.int64)
        return pretrained.tokens(batch, new), mask, [tuple(map(noise, each)) for each in cache]

    cached = {0: "batch", 2: "past"}
    axes = ({0: "batch", 1: "new"}, {0: "batch", 1: "total"}, [(cached, cached)] * len(cache))
    return Subject(model, inputs, (2, 3, 5), axes, rows)


def llama():
    heads = {"num_attention_heads": 32, "num_key_value_heads": 8}
    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "max_position_embeddings": 4096}
    rows = {
        "Llama, a prompt of 2,048": (1, 2048, 0),
        "Llama, a prompt of 1,001": (1, 1001, 0),
        "Llama, a step after 2,048": (1, 1, 2048),
        "Llama, 16 such steps": (16, 1, 2048),
    }
    return _decoder(_wrapped("llama", "decoder", num_hidden_layers=LAYERS, **heads, **sizes), rows)


def resnet():
    model = _wrapped("resnet", "vision")
    return Subject(model, _floats(3, 224, 224), (2,), BATCH, {"ResNet-50, 32 images": (32,)})


class Detector(nn.Module):
    """Five stages that each halve the image, and a pyramid of pools, as in YOLO."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        widths, layers = (3, 32, 64, 128, 256, 512), []
        for before, after in itertools.pairwise(widths):
            layers += [nn.Conv2d(before, after, 3, 2, 1), nn.SiLU()]
            layers += [nn.Conv2d(after, after, 3, 1, 1), nn.SiLU()]
        self.stages, self.pool = nn.Sequential(*layers), nn.MaxPool2d(5, 1, 2)

    def forward(self, x):
        levels = [self.stages(x)]
        for _ in range(3):
            levels.append(self.pool(levels[-1]))
        return torch.cat(levels, 1)


def detector():
    return Subject(Detector(), _floats(3, 640, 640), (2,), BATCH, {"A detector, 8 images": (8,)})


SUBJECTS = {each.__name__: each for each in (bert, vit, whisper, llama, resnet, detector)}

_TWO_LAYERS = {
    2: "num_hidden_layers num_layers n_layer n_layers encoder_layers decoder_layers "
    "num_decoder_layers",
    32000: "vocab_size",
}
# Their default sizes are those of models with billions of weights.
_NARROWER = {
    2048: "hidden_size",
    4096: "intermediate_size ffn_hidden_size",
    16: "num_attention_heads",
    4: "num_key_value_heads num_local_experts num_experts",
    2: "num_experts_per_tok " + _TWO_LAYERS[2],
}


def of_the_zoo(name, kind):
    """At its default width. A transformer has two layers, and a decoder is 2,048 wide at most."""
    is_large = kind == "decoder" and name not in ("gpt2", "opt")
    sizes = {} if kind == "vision" and name not in ("vit", "deit", "dinov2") else _TWO_LAYERS
    own = {"rope_parameters": zoo.OWN[name]["rope_parameters"]} if "+" in name else {}
    model = _wrapped(name, kind, sizes | _NARROWER if is_large else sizes, **own)
    if kind == "decoder":
        rows = {f"{name}, a prompt": (1, 1024, 0), f"{name}, 16 steps": (16, 1, 1023)}
        return _decoder(model, rows)
    if kind in ("encoder", "translator"):
        return Subject(model, _text, (2, 8), TEXT, {name: (16, 384)})
    if kind == "vision":
        return Subject(model, _floats(3, 224, 224), (2,), BATCH, {name: (32,)})
    inputs = _floats(80, 3000) if name == "whisper" else _floats(160000)
    return Subject(model, inputs, (2,), BATCH, {name: (8,)})


ZOO = {
    name: functools.partial(of_the_zoo, name, kind)
    for kind, names in zoo.KINDS.items()
    for name in names.split()
}

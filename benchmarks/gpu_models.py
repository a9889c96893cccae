"""The models that were timed on an H100. The transformers have 4 layers and random weights."""

import dataclasses
import itertools
from collections.abc import Callable

import torch
from torch import nn

from e2e import pretrained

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


def _built(name, kind="AutoModel", **sizes):
    import transformers

    torch.manual_seed(0)
    return getattr(transformers, kind).from_config(transformers.AutoConfig.for_model(name, **sizes))


def _text(_dtype, batch, length):
    return pretrained.text_example(batch, length)


def _floats(*shape):
    return lambda dtype, batch: (torch.randn(batch, *shape).to(dtype),)


class Encoder(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, ids, mask):
        return self.model(ids, attention_mask=mask)[0]


def bert():
    model = Encoder(_built("bert", num_hidden_layers=LAYERS))
    return Subject(model, _text, (2, 8), TEXT, {"BERT, 16x512": (16, 512), "BERT, 1x128": (1, 128)})


def vit():
    model = pretrained.FirstOutput(_built("vit", num_hidden_layers=LAYERS))
    return Subject(model, _floats(3, 224, 224), (2,), BATCH, {"ViT, 32 images": (32,)})


def whisper():
    model = pretrained.FirstOutput(_built("whisper").encoder)
    return Subject(model, _floats(80, 3000), (2,), BATCH, {"Whisper's encoder, 8 clips": (8,)})


class Decoder(Encoder):
    def forward(self, ids, mask, past):
        import transformers

        cache = transformers.DynamicCache()
        for layer, (keys, values) in enumerate(past):
            cache.update(keys, values, layer)
        hidden = self.model(ids, attention_mask=mask, past_key_values=cache)[0]
        return hidden, [(layer.keys, layer.values) for layer in cache.layers]


def llama():
    def inputs(dtype, batch, new, past):
        cache = [tuple(torch.randn(2, batch, 8, past, 64).to(dtype)) for _ in range(LAYERS)]
        cache = [(keys.clone(), values.clone()) for keys, values in cache]
        return pretrained.tokens(batch, new), torch.ones(batch, past + new).long(), cache

    heads = {"num_attention_heads": 32, "num_key_value_heads": 8}
    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "max_position_embeddings": 4096}
    model = Decoder(_built("llama", num_hidden_layers=LAYERS, **heads, **sizes))
    cached = {0: "batch", 2: "past"}
    axes = ({0: "batch", 1: "new"}, {0: "batch", 1: "total"}, [(cached, cached)] * LAYERS)
    rows = {
        "Llama, a prompt of 2,048": (1, 2048, 0),
        "Llama, a step among 2,048": (1, 1, 2047),
        "Llama, 16 such steps": (16, 1, 2047),
    }
    return Subject(model, inputs, (2, 3, 5), axes, rows)


def resnet():
    model = pretrained.FirstOutput(_built("resnet", "AutoModelForImageClassification"))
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

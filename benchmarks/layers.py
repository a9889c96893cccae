"""Models of layers that are written by hand and read floats, so that no guard is proved away."""

import torch
from torch import nn

from e2e.harness import noise

WIDTH, TOKENS, DEPTH = 96, 3136, 4


class LayerNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.bias = (nn.Parameter(noise(WIDTH, seed=n) / 4 + 1) for n in (1, 2))

    def forward(self, x):
        centred = x - x.mean(-1, keepdim=True)
        variance = centred.pow(2).mean(-1, keepdim=True)
        return self.weight * (centred / torch.sqrt(variance + 1e-6)) + self.bias


class RmsNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(noise(WIDTH) / 4 + 1)

    def forward(self, x):
        return self.weight * (x / torch.sqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6))


class RsqrtNorm(RmsNorm):
    """ONNX Runtime fuses nothing here, so the root keeps its guard."""

    def forward(self, x):
        return self.weight * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6))


def with_norms(norm):
    torch.manual_seed(0)
    layers = (layer for _ in range(DEPTH) for layer in (norm(), nn.Linear(WIDTH, WIDTH)))
    return nn.Sequential(*layers).eval(), (noise(1, TOKENS, WIDTH),)


def detector():
    torch.manual_seed(0)
    blocks = ((nn.Conv2d(WIDTH, WIDTH, 1), nn.SiLU(), nn.MaxPool2d(5, 1, 2)) for _ in range(DEPTH))
    layers = (layer for block in blocks for layer in block)
    return nn.Sequential(*layers).eval(), (noise(1, WIDTH, 56, 56),)

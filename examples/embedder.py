"""A model to try the commands on: `onnxscript-nanfix check examples/embedder.py:make --stock`."""

import torch


class Embedder(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.project = torch.nn.Linear(8, 4, bias=False)

    def forward(self, frames):
        features = self.project(frames)
        length = features.norm(dim=-1, keepdim=True) + 1e-8
        return features / length


def make():
    torch.manual_seed(0)
    return Embedder().eval(), (torch.randn(2, 8),)

"""Small models for the tests of sizes and state."""

import torch
import torch.nn.functional as F


class Holding(torch.nn.Module):
    """Calls `function(self, *args)`, with tensors as its buffers and modules as its children."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            if isinstance(part, torch.nn.Module | torch.nn.Parameter):
                setattr(self, name, part)
            else:
                self.register_buffer(name, part)
        self.eval()

    def forward(self, *args):
        return self.function(self, *args)


def last_64(x):
    return x[:, -64:].mean(1) if x.shape[1] > 64 else x.mean(1)


def pairs_of_columns(x):
    x = F.pad(x, (0, 1)) if x.shape[1] % 2 else x
    return x.reshape(x.shape[0], -1, 2).sum(-1)


def scaled_sum(x, y):
    return (x + y) * y.shape[0]


def running_total(model, x):
    model.total.add_(x.sum(0))
    return x + model.total

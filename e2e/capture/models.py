"""Small models for the tests of sizes and state."""

import torch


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


def running_total(model, x):
    model.total.add_(x.sum(0))
    return x + model.total

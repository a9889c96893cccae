"""Gradients inside `forward`, as in force fields and saliency maps."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from e2e.harness import noise

ROWS, IMAGES = ({0: "n"},), ({0: "n", 2: "h", 3: "w"},)


class Holding(nn.Module):
    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.net = function, nn.Sequential(*layers)
        self.eval()

    def forward(self, *args):
        return self.function(self.net, *args)


def gradient(net, x):
    with torch.enable_grad():
        x = x.detach().requires_grad_()
        return torch.autograd.grad(net(x).square().sum(), x)[0]


def backward(net, x):
    with torch.enable_grad():
        x = x.clone().requires_grad_()
        net(x).sum().backward(inputs=[x])
    return x.grad


def second(net, x):
    with torch.enable_grad():
        x = x.detach().requires_grad_()
        (first,) = torch.autograd.grad(net(x).sum(), x, create_graph=True)
        return torch.autograd.grad(first.square().sum(), x)[0]


class Reversing(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.round())
    backward = staticmethod(lambda ctx, grad: -2 * grad)


WAYS = {
    "grad": gradient,
    "backward": backward,
    "second": second,
    "own backward": lambda net, x: gradient(lambda y: net(Reversing.apply(y)), x),
    "jacobian": lambda net, x: torch.autograd.functional.jacobian(lambda y: net(y).sum(0), x),
    "func.grad": lambda net, x: torch.func.grad(lambda y: net(y).sum())(x),
    "vmap of jacrev": lambda net, x: torch.vmap(torch.func.jacrev(net))(x),
    "jacfwd": lambda net, x: torch.func.jacfwd(net)(x[0]) * x.sum(),
}


@pytest.mark.parametrize("way", WAYS)
def test_each_way_to_ask(file, way):
    torch.manual_seed(0)
    model = Holding(WAYS[way], nn.Linear(3, 5), nn.SiLU(), nn.Linear(5, 2), nn.Tanh())
    exported = file(model, noise(4, 3), axes=ROWS)
    for rows in (4, 7, 1):
        exported.check(noise(rows, 3, seed=rows))


LAYERS = {
    "convolutions": lambda: [
        nn.Conv2d(4, 6, 3, stride=2, padding=1, groups=2),
        nn.BatchNorm2d(6),
        nn.ReLU(inplace=True),
        nn.ConvTranspose2d(6, 2, 3, stride=2, padding=1, output_padding=1, dilation=2),
    ],
    "max pool": lambda: [nn.MaxPool2d(3, 2, 1), nn.AdaptiveAvgPool2d(1)],
    "average pools": lambda: [
        nn.AvgPool2d(3, 2, 1, ceil_mode=True, count_include_pad=False),
        nn.AvgPool2d(2, 1, 1),
        nn.AvgPool2d(2, divisor_override=3),
        nn.AdaptiveAvgPool2d((2, 3)),
    ],
}


@pytest.mark.parametrize("layers", LAYERS)
def test_a_saliency_map(file, layers):
    torch.manual_seed(0)
    exported = file(Holding(gradient, *LAYERS[layers]()), noise(2, 4, 12, 14), axes=IMAGES)
    for shape in ((2, 4, 12, 14), (1, 4, 17, 20)):
        exported.check(noise(*shape))


@pytest.mark.parametrize("convolve", [F.conv1d, F.conv_transpose1d])
def test_the_gradient_of_a_convolutions_weights(file, convolve):
    def of_weights(x, weight, bias):
        def loss(*own):
            return convolve(x, *own, stride=2, padding=1, dilation=3, groups=2).square().sum()

        return torch.func.grad(loss, (0, 1))(weight, bias)

    given = noise(4, 2, 3, seed=1), noise(4, seed=2)
    file(of_weights, noise(3, 4, 12), *given).check(noise(3, 4, 12, seed=3), *given)


def test_through_attention_and_a_norm(file):
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(8, 2, 16, activation="gelu", norm_first=True)
    exported = file(Holding(gradient, layer), noise(5, 2, 8), axes=ROWS)
    exported.check(noise(7, 2, 8))


STEPS = {
    "losses": lambda x: (
        F.cross_entropy(x, x.argmin(1))
        + F.cross_entropy(x.T[None, :, None], x.argmin(1)[None, None])
    ),
    "distances": lambda x: sum(torch.cdist(x, x[:3], p) for p in (0.5, 1, 2, 3, torch.inf)),
    "padding": lambda x: F.pad(x[None], (2, 1, 0, 3), mode="replicate"),
    # Each reads the statistics that its forward pass has saved.
    "norms": lambda x: (
        F.instance_norm(x.T[None]).sin()
        + F.group_norm(x.T[None], 1).sin()
        + F.rms_norm(x, [3]).T.sin()
        + F.batch_norm(x, None, None, training=True).T.sin()
    ),
}


@pytest.mark.parametrize("step", STEPS)
def test_backward_passes_that_read_more_than_the_result(file, step):
    exported = file(lambda x: gradient(STEPS[step], x) / 100, noise(5, 3), axes=ROWS)
    exported.check(noise(8, 3))

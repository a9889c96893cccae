"""Export one model with and without the fixes, and print its answers beside eager's."""

import logging
import os
import warnings

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import torch
import torch.nn.functional as F

import onnxscript_nanfix as nanfix


class Model(torch.nn.Module):
    def forward(self, silence, readings, tokens, keep):
        return {
            "x / (norm + 1e-8) of zeros": silence / (silence.norm() + 1e-8),
            "amax of [1, nan, 2]": readings.amax(0),
            "xlogy(0, nan)": torch.xlogy(0.0, readings[1]),
            "attention, a padded row": F.scaled_dot_product_attention(tokens, tokens, tokens, keep),
        }


def main():
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    warnings.simplefilter("ignore", FutureWarning)

    model = Model().eval()
    args = (
        torch.zeros(2),
        torch.tensor([1, torch.nan, 2]),
        torch.tensor([[[[1.0, 2.0], [3.0, 4.0]]]]),
        torch.tensor([[False, False], [False, True]]),
    )
    eager = model(*args)
    stock = torch.onnx.export(model, args, verbose=False)(*args)
    fixed = nanfix.export(model, args, verbose=False)(*args)

    print(f"{'':28}{'eager':>8}{'stock':>8}{'fixed':>8}")
    for name, *results in zip(eager, eager.values(), stock, fixed, strict=True):
        print(f"{name:28}" + "".join(f"{result.flatten()[0]:8g}" for result in results))


if __name__ == "__main__":
    main()

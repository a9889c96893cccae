"""torchvision and timm, as they come. `nox -s vision` installs them."""

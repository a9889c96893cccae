"""The supported versions, and the error for one that lacks a name."""

from __future__ import annotations

import contextlib
import importlib.metadata
from collections.abc import Iterator

SUPPORTED = {"torch": ">=2.11,<3", "onnxscript": ">=0.7.2,<0.8"}


def _installed(package: str) -> str:
    try:
        return f"{package} {importlib.metadata.version(package)}"
    except importlib.metadata.PackageNotFoundError:
        return f"no {package}"


class UnsupportedVersionError(ImportError):
    """The installed torch or onnxscript lacks something that this package relies on."""


def unsupported(missing: str) -> UnsupportedVersionError:
    supported = " and ".join(name + versions for name, versions in SUPPORTED.items())
    installed = " and ".join(map(_installed, SUPPORTED))
    return UnsupportedVersionError(
        f"onnxscript_nanfix supports {supported}, but found {installed}, "
        f"where something that it relies on is missing: {missing}"
    )


@contextlib.contextmanager
def required() -> Iterator[None]:
    """Turn a missing upstream name into one message that gives the supported versions."""
    try:
        yield
    except UnsupportedVersionError:
        raise
    except (ImportError, AttributeError) as error:
        raise unsupported(str(error)) from error

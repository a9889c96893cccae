"""Writing a model and its data file so that a failure leaves existing files as they were."""

from __future__ import annotations

import contextlib
import os
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path


def check_destination(path: Path) -> None:
    """Raise now what saving would raise only after a long export."""
    if path.is_dir():
        raise IsADirectoryError(f"Cannot write the model to {path}: it is a directory.")
    if not path.parent.is_dir():
        raise FileNotFoundError(f"Cannot write the model to {path}: no directory {path.parent}.")


def save_atomically(path: Path, save: Callable[[Path], object]) -> None:
    """Call `save` with a scratch path of the same name, then move what it wrote into place."""
    with tempfile.TemporaryDirectory(prefix=".nanfix-", dir=path.parent) as scratch:
        new, old = Path(scratch, "new"), Path(scratch, "old")
        new.mkdir()
        old.mkdir()
        save(new / path.name)

        with contextlib.ExitStack() as undo:
            # The model goes last, so that it never refers to data that is not there yet.
            for data in (file for file in list(new.iterdir()) if file.name != path.name):
                destination = path.with_name(data.name)
                if destination.is_file():
                    shutil.copymode(destination, data)
                    os.replace(destination, old / data.name)
                    undo.callback(os.replace, old / data.name, destination)
                os.replace(data, destination)
                undo.callback(destination.unlink)
            if path.exists():
                shutil.copymode(path, new / path.name)
            # Resolved, to write through a symbolic link as a plain save does.
            shutil.move(new / path.name, path.resolve())
            undo.pop_all()

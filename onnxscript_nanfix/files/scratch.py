"""A hidden folder to write into before a file is moved into place."""

from __future__ import annotations

import contextlib
import os
import re
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path

import filelock

PREFIX = ".nanfix-"
_NAME = re.compile(rf"({re.escape(PREFIX)}\w{{8}})(\.lock)?")
# On Windows, a file that is moved out of a private folder stays private.
_MODE = 0o777 if os.name == "nt" else 0o700


@contextlib.contextmanager
def _owning(folder: Path) -> Iterator[bool]:
    """Whether this process has the folder's lock, which the system frees when a process dies."""
    path = folder.with_name(f"{folder.name}.lock")
    lock = filelock.FileLock(path, timeout=0)
    try:
        lock.acquire()
    except (OSError, NotImplementedError):  # A timeout, or a file system without locks.
        yield False
        return
    try:
        yield True
    finally:
        lock.release()
        with contextlib.suppress(OSError):
            path.unlink()


def _sweep(parent: Path) -> None:
    """Remove what saves have left that were killed."""
    found = (_NAME.fullmatch(each.name) for each in parent.glob(f"{PREFIX}*"))
    for name in {each[1] for each in found if each}:
        with _owning(parent / name) as is_abandoned:
            if is_abandoned:
                shutil.rmtree(parent / name, ignore_errors=True)


@contextlib.contextmanager
def folder_in(parent: Path) -> Iterator[Path]:
    _sweep(parent)
    folder = parent / f"{PREFIX}{secrets.token_hex(4)}"
    with _owning(folder):
        folder.mkdir(_MODE)
        try:
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)

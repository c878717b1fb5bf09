"""Write a file whole, or not at all."""

import glob
import os
import uuid
from os import PathLike
from pathlib import Path

from pyro_sde.inference import ranks


def write_atomically(path: str | PathLike[str], content: bytes) -> None:
    if ranks.is_follower():
        return
    target = Path(path).resolve()
    if target.is_char_device() or target.is_fifo():  # renaming onto one would destroy it
        target.write_bytes(content)
        return
    partial = target.with_name(f".{target.name[:50]}.{uuid.uuid4().hex}.partial")
    try:
        with partial.open("xb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        partial.unlink(missing_ok=True)


def remove_leftovers(path: str | PathLike[str]) -> None:
    """Of writes to ``path`` that were killed."""
    target = Path(path).resolve()
    for partial in target.parent.glob(f".{glob.escape(target.name[:50])}.{'?' * 32}.partial"):
        partial.unlink(missing_ok=True)

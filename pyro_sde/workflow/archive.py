"""The file of a saved fit: tensors in safetensors, with all else as JSON in its header."""

import datetime
import hashlib
import json
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.torch
import torch
from torch import Tensor

from pyro_sde import __version__

from .files import write_atomically

FORMAT = 1
_KEY = "pyro_sde"


def _encode(value: Any, tensors: dict[str, Tensor]) -> Any:
    """As JSON. Every object in it has one key, which says what it stands for."""
    value = value.item() if isinstance(value, np.number | np.bool_) else value
    if isinstance(value, Tensor):
        tensors[name := str(len(tensors))] = value.detach().clone(
            memory_format=torch.contiguous_format
        )
        return {"tensor": name}
    if isinstance(value, dict):
        return {"dict": {key: _encode(x, tensors) for key, x in value.items()}}
    if isinstance(value, list | tuple):
        items = [_encode(x, tensors) for x in value]
        return items if isinstance(value, list) else {"tuple": items}
    if isinstance(value, datetime.date):
        return {"datetime" if isinstance(value, datetime.datetime) else "date": value.isoformat()}
    if isinstance(value, float) and not np.isfinite(value):
        return {"float": repr(value)}
    if value is None or isinstance(value, str | int | float):
        return value
    raise TypeError(f"{value!r} cannot be saved. Use text, numbers or dates as labels and options.")


def _decode(value: Any, tensors: dict[str, Tensor]) -> Any:
    if isinstance(value, list):
        return [_decode(x, tensors) for x in value]
    if not isinstance(value, dict):
        return value
    [(kind, content)] = value.items()
    readers: dict[str, Any] = {
        "tensor": tensors.__getitem__,
        "dict": lambda items: {key: _decode(x, tensors) for key, x in items.items()},
        "tuple": lambda items: tuple(_decode(items, tensors)),
        "datetime": datetime.datetime.fromisoformat,
        "date": datetime.date.fromisoformat,
        "float": float,
    }
    return readers[kind](content)


def _digest(text: str, tensors: dict[str, Tensor]) -> str:
    found = hashlib.sha256(text.encode())
    for name in sorted(tensors):
        found.update(tensors[name].numpy().tobytes())
    return found.hexdigest()


def write(path: str | PathLike[str], content: dict[str, Any]) -> None:
    tensors: dict[str, Tensor] = {}
    text = json.dumps(_encode(content, tensors))
    header = {
        _KEY: text,
        "format_version": str(FORMAT),
        "written_by": __version__,
        "sha256": _digest(text, tensors),
    }
    write_atomically(path, safetensors.torch.save(tensors, header))


def read(path: str | PathLike[str]) -> dict[str, Any]:
    damaged = f"{path} is cut short, damaged, or not a saved fit. Copy it or save it again."
    Path(path).open("rb").close()  # for the system's own reason, if it cannot be read
    try:
        with safetensors.safe_open(path, "pt") as file:
            header, names = file.metadata() or {}, file.keys()
            # Copies, since the file may be replaced while the fit is in use.
            tensors = {name: file.get_tensor(name).clone() for name in names}
    except safetensors.SafetensorError as error:
        raise ValueError(damaged) from error
    version = header.get("format_version", "")
    if _KEY in header and version.isdecimal() and int(version) > FORMAT:
        raise ValueError(
            f"{path} has format {version}, from pyro-sde {header.get('written_by')}, but this "
            f"version reads up to format {FORMAT}. Upgrade pyro-sde."
        )
    if version != str(FORMAT) or header.get("sha256") != _digest(header.get(_KEY, ""), tensors):
        raise ValueError(damaged)
    return _decode(json.loads(header[_KEY]), tensors)

"""From what a user types to a model, an objective or a list."""

import csv
import importlib.util
import inspect
import sys
import typing
from pathlib import Path
from typing import Any

from pyro_sde import inference
from pyro_sde.inference.joint import Program
from pyro_sde.models import BUILT_IN

OBJECTIVES = {
    "renyi": inference.RenyiELBO,
    "enko": inference.EnKO,
    "fivo": inference.FIVO,
    "psvo": inference.PSVO,
}


def split(given: list[str] | None) -> list[str]:
    """An option may be repeated, or hold a list. An item with a comma goes in double quotes."""
    return [item.strip() for row in csv.reader(given or []) for item in row if item.strip()]


def model_named(text: str) -> Program:
    file, marker, name = text.rpartition(".py:")
    if not marker:
        return _build(text, BUILT_IN, "model", ", or file.py:function")
    path = Path(file + ".py").resolve(strict=True)
    sys.path.append(str(path.parent))  # for the files beside it
    spec = importlib.util.spec_from_file_location(f"pyro_sde_model_{path.stem}", path)
    assert spec and spec.loader
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    found = getattr(module, name, None)
    if not callable(found):
        raise ValueError(f"{path} defines no function or model called {name!r}.")
    return found() if isinstance(found, type) else found


def objective_named(text: str) -> inference.Objective:
    return _build(text, OBJECTIVES, "objective")


def options_of(kind: type) -> str:
    """As they are typed; one in capitals has no default."""
    return ",".join(
        f"{name}={name.upper() if x.default is x.empty else x.default}"
        for name, x in inspect.signature(kind).parameters.items()
    )


def _build(text: str, known: dict[str, Any], role: str, others: str = "") -> Any:
    name, _, listed = text.partition(":")
    kind = known.get(name.strip().casefold().replace("_", "-").replace("é", "e"))
    if kind is None:
        raise ValueError(f"{name!r} is no {role}. Use one of {', '.join(known)}{others}.")
    hints, options = typing.get_type_hints(kind.__init__), {}
    try:
        for key, _, value in (item.partition("=") for item in split([listed])):
            key = key.strip().replace("-", "_")
            options[key] = _value(value.strip(), hints[key])
        return kind(**options)
    except (KeyError, TypeError) as error:
        raise ValueError(
            f"{text!r} lacks an option, or has a wrong one. Write any of them as in "
            f"{name}:{options_of(kind)}"
        ) from error


def _value(text: str, hint: Any) -> Any:
    """``text`` as one of the types that ``hint`` allows."""
    kinds = typing.get_args(hint) or (hint,)
    if str in kinds:
        return text
    if text.casefold() == "none" and type(None) in kinds:
        return None
    try:
        if bool in kinds:
            return {"true": True, "false": False}[text.casefold()]
        return float(text) if float in kinds else int(text) if int in kinds else text
    except ValueError as error:
        raise TypeError(text) from error

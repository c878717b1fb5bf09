"""Save a fit, and load it. The file holds numbers and names, and never code."""

import copy
import dataclasses
import inspect
from collections.abc import Callable
from os import PathLike
from typing import Any

import pyro
import torch
from torch import Tensor, nn

from pyro_sde import inference
from pyro_sde.clock import Clock
from pyro_sde.engine import Tensors
from pyro_sde.extras import PerTime
from pyro_sde.inference import DriftGuide, GRUGuide, Guide, LinearizedGuide, Objective, PriorGuide
from pyro_sde.inference.guide import prototype
from pyro_sde.inference.joint import Program, ordinary_sites, trace_guide
from pyro_sde.models import BUILT_IN
from pyro_sde.scales import Scales
from pyro_sde.series import TimeSeries

from . import archive, fingerprint
from .ownership import Parameters, seeded
from .posterior import Posterior
from .results import Fit

_GUIDES = {x.__name__: x for x in (DriftGuide, GRUGuide, LinearizedGuide, PriorGuide)}
_OBJECTIVES = {
    name: x
    for name, x in vars(inference).items()
    if isinstance(x, type) and issubclass(x, Objective) and x is not Objective
}
_DATA = "times lengths starts values censoring events channels ids indices population layout"
_RECORDS = ("seed", "losses", "notes", "has_settled", "reads_later_inputs")


def pack(fit: Fit) -> dict[str, Any]:
    with seeded(0), fit.scope():
        sites = ordinary_sites(trace_guide(fit.guide, fit.data)[0])
        points = {name: site["value"].detach() for name, site in sites.items()}
        content: dict[str, Any] = {
            "model": _describe(fit.model, BUILT_IN),
            "guide": _describe(fit.guide, _GUIDES),
            "objective": _describe(fit.objective, _OBJECTIVES),
            "fingerprint": fingerprint.evaluate(fit.model, fit.data, points),
            "points": points,
            "learned": _learned(fit.model, fit.guide),
            "data": _pack_data(fit.data),
            "corrected": fit.corrected and vars(fit.corrected),
        }
        content["learned"] = {name: x.detach().clone() for name, x in content["learned"].items()}
    return content | {name: getattr(fit, name) for name in _RECORDS}


def load(
    path: str | PathLike[str],
    model: Program | None = None,
    guide: Program | Callable[[Program], Guide] | None = None,
    *,
    device: str = "cpu",
) -> Fit:
    """Open what ``Fit.save`` wrote, or a checkpoint.

    Args:
        path: The file.
        model: The model as it was given to ``fit``, unless it is one of ``models.BUILT_IN``. It is
            checked against the one that was fitted.
        guide: Likewise, if it was hand-written or had ``sites=``.
        device: For its queries; see ``fit``.
    """
    saved = archive.read(path)
    model, guide = copy.deepcopy((model, guide))
    data = unpack_data(saved["data"])
    model = model if model is not None else _build(saved["model"], BUILT_IN, "model", path)
    assert model is not None
    chosen: Any = guide(model) if isinstance(guide, type) else guide
    chosen = chosen if chosen is not None else _build(saved["guide"], _GUIDES, "guide", path, model)
    described = saved["objective"]  # only a record, so one of the user's own is not needed
    objective = described["options"] and _build(described, _OBJECTIVES, "objective", path)
    parameters = Parameters(data.values.dtype)
    with seeded(0), parameters.scope():
        try:
            prototype(model, lambda path: None, data)
            own = parameters.trainable()
            trace_guide(chosen, data)
            restore(saved, model, chosen, data)
        except (ValueError, RuntimeError, LookupError) as error:
            raise ValueError(
                f"This is not the model that {path} was fitted with: {str(error).rstrip('.')}. "
                f"Pass {saved['model']['name']} as it was then, or fit again."
            ) from error
        parameters.keep(model, chosen)
    corrected = saved["corrected"] and Posterior(**saved["corrected"])
    records = {name: saved[name] for name in _RECORDS}
    return Fit(
        model,
        chosen,
        objective,
        data,
        parameters,
        own,
        corrected=corrected,
        device=device,
        **records,
    )


def restore(saved: dict[str, Any], model: Program, guide: Program, data: TimeSeries) -> None:
    """Inside a fit's scope, put back what was learned, and check that the model is the same."""
    _restore(_learned(model, guide), saved["learned"])
    found = fingerprint.evaluate(model, data, dict(saved["points"]))
    if part := fingerprint.difference(saved["fingerprint"], found, saved["points"]):
        raise ValueError(f"{part} differs")


def _describe(part: Any, known: dict[str, Any]) -> dict[str, Any]:
    """Its name, and if it can be made from them alone, its options."""
    name = next((name for name, kind in known.items() if type(part) is kind), None)
    if name is None or getattr(part, "autoguide", None):
        return {"name": getattr(part, "__name__", type(part).__name__), "options": None}
    names = inspect.signature(type(part)).parameters
    options = {x: vars(part)[x] for x in names if x in vars(part)}
    options |= options.pop("options", getattr(part, "options", {}))
    if callable(options.get("beta")):
        options["beta"] = part.beta(part.steps_taken)
    return {"name": name, "options": options}


def _build(
    described: dict[str, Any], known: dict[str, Any], role: str, path: object, *arguments: Any
) -> Any:
    if described["options"] is None or described["name"] not in known:
        raise ValueError(
            f"{path} was fitted with a {role} of your own, {described['name']}, and holds no code. "
            f"Pass that as {role}=."
        )
    return known[described["name"]](*arguments, **described["options"])


def _learned(model: Program, guide: Program) -> Tensors:
    """The tensors themselves, inside a fit's scope: the store's, and the rest of the modules'."""
    found = {f"param.{name}": x for name, x in pyro.get_param_store().named_parameters()}
    stored = set(map(id, found.values()))
    for role, part in {"model": model, "guide": guide}.items():
        if isinstance(part, nn.Module):
            state = part.state_dict(keep_vars=True)
            found |= {f"{role}.{name}": x for name, x in state.items() if id(x) not in stored}
    return found


@torch.no_grad()
def _restore(live: Tensors, saved: Tensors) -> None:
    for name in {*live, *saved}:
        # EnKO's gain, which nothing here makes.
        if name not in live and name.startswith("param.") and name.endswith("_gain_scale"):
            pyro.param(name.removeprefix("param."), saved[name])
        elif name not in live or name not in saved or live[name].shape != saved[name].shape:
            raise ValueError(f"only one of them has {name!r} in this shape")
        else:
            live[name].copy_(saved[name])


def _pack_data(data: TimeSeries) -> dict[str, Any]:
    return {name: getattr(data, name) for name in _DATA.split()} | {
        "scales": data.scales._asdict(),
        "clock": data.clock and dataclasses.asdict(data.clock),
        "covariates": {
            k: x if isinstance(x, Tensor) else vars(x) for k, x in data.covariates.items()
        },
    }


def unpack_data(packed: dict[str, Any]) -> TimeSeries:
    covariates = packed["covariates"].items()
    changes = {
        "scales": Scales(**packed["scales"]),
        "clock": packed["clock"] and Clock(**packed["clock"]),
        "covariates": {k: x if isinstance(x, Tensor) else PerTime(**x) for k, x in covariates},
        "stands_for": len(packed["times"]),
        "is_blank": False,
        "unread": (),
    }
    return TimeSeries.__new__(TimeSeries).replace(**packed | changes)

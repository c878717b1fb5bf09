"""A drug that is absorbed and eliminated at first order, in subjects who differ."""

from dataclasses import dataclass

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor

import pyro_sde as sde

from .parts import around, expect_channels


@dataclass(frozen=True)
class OneCompartment:
    """The amounts in the gut and the body, ``da = −ka a dt`` and ``db = (ka a − ke b) dt``.

    The concentration is ``b ke / Cl``, with an ``additive`` and a ``proportional`` error. Each
    subject's ``(log ka, log ke, log Cl)`` differ from the population's by normal random effects,
    whose standard deviations are ``omega``.

    Args:
        dose: The name, in any letter case, of an event, or of a covariate for one dose at time 0.
        oral: Whether doses enter the gut. Otherwise they enter the body, and ``ka`` means nothing.
    """

    dose: str = "dose"
    oral: bool = True

    def __call__(self, data: sde.TimeSeries) -> Tensor:
        expect_channels(data, "the concentration")
        scales, name = data.scales, self._dose_in(data)
        rate = (4 * scales.typical_gap * scales.span) ** -0.5
        volume = scales.extras[name][0] / float(scales.mean + scales.spread)
        guesses = torch.tensor([1.5 / scales.typical_gap, rate, rate * volume]).log()
        names = ("log_ka", "log_ke", "log_cl")
        typical = [pyro.sample(k, dist.Normal(x, 1.2)) for k, x in zip(names, guesses, strict=True)]
        omega = around("omega", torch.full((3,), 0.25), 0.7, names)
        additive = around("additive", 0.1 * scales.spread[0])
        proportional = around("proportional", 0.1, 0.7)
        route = torch.tensor([1.0, 0.0] if self.oral else [0.0, 1.0])

        def drift(t: Tensor, z: Tensor, rates: Tensor) -> Tensor:
            absorbed, eliminated = (rates[..., :2] * z).unbind(-1)
            return torch.stack([-absorbed, absorbed - eliminated], -1)

        def measure(t: Tensor, z: Tensor, rates: Tensor) -> dist.Normal:
            level = z[..., 1:] * rates[..., 1:2] / rates[..., 2:]
            return dist.Normal(level, (additive**2 + (proportional * level) ** 2).sqrt())

        def swallow(t: Tensor, z: Tensor, /, **given: Tensor) -> Tensor:
            return z + given[name] * route

        with data.plate():
            own = pyro.sample("subject", dist.Normal(torch.stack(typical), omega).to_event(1))
            if name in data.events:
                initial, t0, jump = 0 * route, data.times[:, 0], swallow
            else:
                initial, t0, jump = data.covariates[name][:, None] * route, 0 * data.starts, None  # type: ignore[index]
            process, inputs = sde.SDE(drift, None, initial), {"rates": own.exp()}
            z = sde.path("z", process, data, t0=t0, inputs=inputs, jump=jump)
            return sde.observe("x", z, measure, data)

    def _dose_in(self, data: sde.TimeSeries) -> str:
        is_dated = data.clock is not None and data.clock.origin is not None
        fixed = [k for k, x in data.covariates.items() if isinstance(x, Tensor) and not is_dated]
        found = [x for x in [*data.events, *fixed] if x.casefold() == self.dose.casefold()]
        if not found or set(data.events) - set(found):
            raise ValueError(
                f"This model needs its doses as the only event, named {self.dose!r}; or, if times "
                "count from a single dose, as a covariate of that name. Read them with events= or "
                "covariates=, or give the model another name as its dose."
            )
        if found[0] in fixed and (data.starts < 0).any():
            raise ValueError("With samples before time 0, the dose must be an event; see events=.")
        return found[0]

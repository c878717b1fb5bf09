"""The sequential VAEs on which Ishizone, Higuchi and Nakamura compare objectives.

Each works in discrete time on standardised values, and has its own ``guide``:
``sde.fit(model, data, guide=model.guide, objective=...)``.
"""

from typing import Any

import pyro.distributions as dist
import torch
from torch import Tensor, nn
from torch.nn.functional import softplus

import pyro_sde as sde
from pyro_sde.encoder import BackwardGRU


class _Gaussian(nn.Module):
    """A network's diagonal normal. Unless it ``varies``, its scale is learned but constant."""

    def __init__(self, inputs: int, hidden: int, outputs: int, varies: bool = True) -> None:
        super().__init__()
        self.body = nn.Sequential(
            nn.Linear(inputs, hidden), nn.Tanh(), nn.Linear(hidden, (1 + varies) * outputs)
        )
        self.scale = None if varies else nn.Parameter(torch.zeros(outputs))

    def forward(self, *parts: Tensor, shift: Tensor | float = 0.0) -> dist.Normal:
        found = self.body(torch.cat(parts, -1))
        mean, scale = found.chunk(2, -1) if self.scale is None else (found, self.scale)
        return dist.Normal(shift + mean, softplus(scale - 1) + 1e-3)


def _product(a: dist.Normal, b: dist.Normal) -> dist.Normal:
    share = a.scale**2 / (a.scale**2 + b.scale**2)
    return dist.Normal(a.loc + share * (b.loc - a.loc), b.scale * share.sqrt())


class _SequentialVAE(nn.Module):
    """Networks are made on first use, so that the seed of a fit covers them."""

    def __init__(self, latent_dim: int = 2, hidden_size: int = 32) -> None:
        super().__init__()
        self.latent_dim, self.hidden_size = latent_dim, hidden_size

    def _set_up(self, channels: int) -> None:
        raise NotImplementedError

    def _enter(self, data: sde.TimeSeries) -> dist.Normal:
        """Register the networks, and give the prior of the first state."""
        if not hasattr(self, "mean"):
            self.register_buffer("mean", data.scales.mean)
            self.register_buffer("spread", data.scales.spread)
            self._set_up(len(data.channels))
        sde.register("vae", self)
        return dist.Normal(torch.zeros(self.latent_dim), 1.0)

    def _standard(self, values: Tensor) -> Tensor:
        return (values - self.mean) / self.spread  # type: ignore[operator]

    def _features(self, data: sde.TimeSeries) -> Tensor:
        """``[series, time, 2 · channel]``: the values, and where they are missing."""
        return torch.cat([self._standard(data.values).nan_to_num(), ~data.mask], -1)

    def _in_units(self, standard: dist.Normal) -> dist.Normal:
        return dist.Normal(self.mean + self.spread * standard.loc, self.spread * standard.scale)

    def _path(self, process: sde.Markov, data: sde.TimeSeries, **ahead: Tensor) -> Any:
        inputs = {name: sde.PerTime(x, use="next") for name, x in ahead.items()}
        return sde.path("z", process, data, t0=data.times[:, 0], inputs=inputs)


class SVO(_SequentialVAE):
    """The Markov model of Moretti et al. (2019): ``p(z' | z)`` and ``p(x | z)``.

    Both have constant variances. Its guide multiplies the transition by a normal from a
    bidirectional GRU.
    """

    def _set_up(self, channels: int) -> None:
        size, hidden = self.latent_dim, self.hidden_size
        self.step, self.decoder = (
            _Gaussian(size, hidden, n, varies=False) for n in (size, channels)
        )
        self.earlier, self.later = (BackwardGRU(2 * channels, hidden) for _ in range(2))
        self.encoder = _Gaussian(2 * hidden, hidden, size)

    def forward(self, data: sde.TimeSeries) -> Tensor:
        process = sde.Markov(lambda t, z: self.step(z, shift=z), self._enter(data).to_event(1))
        with data.plate():
            z = self._path(process, data)
            return sde.observe("x", z, lambda t, z: self._in_units(self.decoder(z)), data)

    def guide(self, data: sde.TimeSeries) -> None:
        prior, features = self._enter(data), self._features(data)
        earlier = self.earlier(features.flip(1), data.listed.flip(1)).flip(1)
        seen = self.encoder(earlier, self.later(features, data.listed))
        first = _product(prior, dist.Normal(seen.loc[:, 0], seen.scale[:, 0]))

        def transition(t: Tensor, z: Tensor, loc: Tensor, scale: Tensor) -> dist.Normal:
            return _product(self.step(z, shift=z), dist.Normal(loc, scale))

        with data.plate():
            self._path(
                sde.Markov(transition, first.to_event(1)), data, loc=seen.loc, scale=seen.scale
            )


class _Recurrent(_SequentialVAE):
    """``p(z' | z, h)`` and ``p(x' | z', h)``, for a GRU's memory ``h`` of all before them."""

    cell: nn.GRUCell
    decoder: _Gaussian

    def transition(self, t: Tensor, z: Tensor, h: Tensor) -> dist.Normal:
        raise NotImplementedError

    def memory(self, h: Tensor, z: Tensor, x: Tensor) -> Tensor:
        raise NotImplementedError

    def forward(self, data: sde.TimeSeries) -> Tensor:
        initial, empty = self._enter(data).to_event(1), torch.zeros(self.hidden_size)
        with data.plate():
            z = self._path(sde.Markov(self.transition, initial, self.memory, empty), data)
            return sde.observe("x", z, lambda t, z, h: self._in_units(self.decoder(z, h)), data)


class VRNN(_Recurrent):
    """Chung et al. (2015): the memory reads ``z`` and ``x``, and alone gives the next ``z``.

    Its guide is ``q(z' | x', h)``, and does not look ahead.
    """

    def _set_up(self, channels: int) -> None:
        size, hidden = self.latent_dim, self.hidden_size
        self.cell = nn.GRUCell(size + channels, hidden)
        self.step = _Gaussian(hidden, hidden, size)
        self.decoder = _Gaussian(size + hidden, hidden, channels)
        self.encoder = _Gaussian(2 * channels + hidden, hidden, size)

    def transition(self, t: Tensor, z: Tensor, h: Tensor) -> dist.Normal:
        return self.step(h)

    def memory(self, h: Tensor, z: Tensor, x: Tensor) -> Tensor:
        return self.cell(torch.cat([z, self._standard(x)], -1), h)

    def guide(self, data: sde.TimeSeries) -> None:
        self._enter(data)
        features, empty = self._features(data), torch.zeros(self.hidden_size)
        first = self.encoder(features[:, 0], empty.expand(len(data), -1)).to_event(1)
        process = sde.Markov(lambda t, z, h, x: self.encoder(x, h), first, self.memory, empty)
        with data.plate():
            self._path(process, data, x=features)


class SRNN(_Recurrent):
    """Fraccaro et al. (2016): the memory reads only ``x``, and the next ``z`` depends on the last.

    Its guide corrects the transition's mean from a backward GRU, which here reads the values alone;
    the memory joins it in the last network.
    """

    def _set_up(self, channels: int) -> None:
        size, hidden = self.latent_dim, self.hidden_size
        self.cell = nn.GRUCell(channels, hidden)
        self.step = _Gaussian(size + hidden, hidden, size)
        self.decoder = _Gaussian(size + hidden, hidden, channels)
        self.later = BackwardGRU(2 * channels, hidden)
        self.encoder = _Gaussian(size + 2 * hidden, hidden, size)

    def transition(self, t: Tensor, z: Tensor, h: Tensor) -> dist.Normal:
        return self.step(z, h)

    def memory(self, h: Tensor, z: Tensor, x: Tensor) -> Tensor:
        return self.cell(self._standard(x), h)

    def guide(self, data: sde.TimeSeries) -> None:
        self._enter(data)
        later, empty = (
            self.later(self._features(data), data.listed),
            torch.zeros(self.hidden_size),
        )
        nothing = later.new_zeros(len(data), self.latent_dim + self.hidden_size)

        def transition(t: Tensor, z: Tensor, h: Tensor, later: Tensor) -> dist.Normal:
            return self.encoder(z, h, later, shift=self.step(z, h).loc)

        first = self.encoder(nothing, later[:, 0]).to_event(1)
        with data.plate():
            self._path(sde.Markov(transition, first, self.memory, empty), data, later=later)

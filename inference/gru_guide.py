"""A guide whose potential comes from a backward GRU."""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.distributions.transforms import identity_transform

from pyro_sde.encoder import BackwardGRU
from pyro_sde.engine import Tensors
from pyro_sde.grid import first_from, take
from pyro_sde.laws import Law, matvec
from pyro_sde.paths import Path
from pyro_sde.proposals import Proposal

from .calibration import calibrate
from .guide import Guide
from .joint import Program
from .potential import Conditional, PotentialProposal

_FULL_UP_TO = 8  # states; beyond that, a Cholesky factor at each step costs more than it gains
_FIRST_MEMORY = 4.0  # in typical gaps


class GRUGuide(Guide):
    """Proposes each step's noise from ``N(0, I) ψ``, where ψ stands for the observations to come.

    A GRU reads values, masks and gaps backwards, and gives a Gaussian ψ at each observation. It is
    carried back through the steps of a gap along the model's own drift and diffusion. Such a guide
    can shrink the noise as well as shift it, so it does not bias the fitted diffusion.

    Args:
        model: The model.
        hidden_size: Of the GRU.
        full_covariance: Whether ψ couples the state's coordinates. By default it does for up to 8.
        sites: See ``Guide``.
    """

    def __init__(
        self,
        model: Program,
        hidden_size: int = 32,
        full_covariance: bool | None = None,
        sites: Callable[[Program], Program] | None = None,
    ) -> None:
        super().__init__(model, sites)
        self.hidden_size, self.full_covariance = hidden_size, full_covariance
        self.encoders = nn.ModuleList()
        self.names: list[str] = []

    def set_up(self, path: Path) -> None:
        full = (
            path.state_size <= _FULL_UP_TO if self.full_covariance is None else self.full_covariance
        )
        self.encoders.append(_Encoder(path, self.hidden_size, full and path.state_size > 1))
        self.names.append(path.name)

    def decaying(self) -> list[nn.Module]:
        """The networks whose weights ``fit`` shrinks, so that they suit new series too."""
        return [x for encoder in self.encoders for x in encoder.children()]

    def propose(self, path: Path) -> Proposal:
        return self.encoders[self.names.index(path.name)](path)


class _Encoder(nn.Module):
    """From one path's data to its potentials, in units that it fixes when it is made."""

    mean: Tensor  # [channel]
    spread: Tensor
    gap: Tensor  # the typical one
    centre: Tensor  # [state]
    scale: Tensor
    first_error: Tensor

    def __init__(self, path: Path, hidden_size: int, full: bool) -> None:
        super().__init__()
        scales, size = path.data.scales, path.state_size
        self.register_buffer("mean", scales.mean.to(path.dtype))
        self.register_buffer("spread", scales.spread.to(path.dtype))
        self.register_buffer("gap", torch.tensor(scales.typical_gap, dtype=torch.float64))
        found = calibrate(path)
        self.register_buffer("centre", found.states.mean(0))
        self.register_buffer("scale", (found.states.var(0, correction=0) + found.variance).sqrt())

        # The state is mostly read straight off the observation; the GRU corrects that.
        x = self._filled(path)[found.series, found.times].double()
        target = ((found.states - self.centre) / self.scale).double()
        weight = torch.linalg.solve(x.T @ x + 1e-3 * len(x) * torch.eye(x.shape[1]), x.T @ target)
        self.direct = nn.Parameter(weight.to(path.dtype).contiguous())
        unexplained = (target - x @ weight).square().mean(0).to(path.dtype)
        self.register_buffer("first_error", (unexplained + found.variance / self.scale**2).sqrt())

        self.sizes = [size] * 4 + [size * size * full]
        self.gru = BackwardGRU(2 * x.shape[1] + 1, hidden_size).to(path.dtype)
        self.head = self._zero_layer(hidden_size, path)
        # ψ is Gaussian in the state, so it cannot tilt a start that is Gaussian in, say, its log.
        apart = path.initial_law.transform != path.dynamics.transform
        apart = apart and not (path.is_discrete and path.dynamics.transform != identity_transform)
        self.start_head = self._zero_layer(hidden_size, path) if apart else None

    def _zero_layer(self, hidden_size: int, path: Path) -> nn.Linear:
        layer = nn.Linear(hidden_size, sum(self.sizes), dtype=path.dtype)
        nn.init.zeros_(layer.weight)
        nn.init.zeros_(layer.bias)
        return layer

    def _filled(self, path: Path) -> Tensor:
        """``[series, time, channel]``, standardised; a missing cell takes the next value, or 0."""
        if path.data.values.shape[-1] != len(self.mean):
            raise ValueError(
                f"This guide reads {len(self.mean)} channels, but the data has "
                f"{len(path.data.channels)}. Make a new guide for new channels."
            )
        values = (path.data.values.to(path.dtype) - self.mean) / self.spread
        missing = values.isnan()
        if (missing.any(-1) & ~missing.all(-1)).any():
            values = values.gather(1, first_from(~missing).remainder(values.shape[1]))
        return values.nan_to_num()

    def _read(self, path: Path) -> tuple[Tensor, Tensor]:
        """The GRU's states and the direct estimates, at the start and then at each observation."""
        key = ("features", path.dtype, *self.mean.tolist(), *self.spread.tolist(), self.gap.item())
        if key not in path.grid.cache:
            path.grid.cache[key] = self._features(path)
        features, present, values = path.grid.cache[key]
        return self.gru(features, present), values @ self.direct

    def _features(self, path: Path) -> tuple[Tensor, Tensor, Tensor]:
        data, observed = path.data, path.data.observed
        counts = observed.sum(1, keepdim=True)
        rows = (~observed).to(torch.uint8).argsort(dim=1, stable=True)[:, : data.room_for(counts)]
        present = torch.arange(rows.shape[1]) < counts
        times = torch.cat([path.starts[:, None], take(data.times, rows)], 1)
        gaps = (times.diff() * present).clamp(min=0) / self.gap
        rows = torch.cat([rows[:, :1], rows], 1)
        values, mask = take(self._filled(path), rows), take(data.mask, rows).to(path.dtype)
        mask[:, 0] = 0
        following = nn.functional.pad(gaps.log1p(), (0, 1)).to(path.dtype)
        features = torch.cat([values.clamp(-10, 10), mask - 1, following[..., None]], -1)
        # Where the start is at the first observation, its state is that observation's.
        present = torch.cat([gaps[:, :1] > 1e-3, present], 1)
        return features, present, values

    def _potential(self, output: Tensor, direct: Tensor, centre: Tensor, scale: Tensor) -> Tensors:
        """ψ from a head's ``output`` ``[..., output]``, for a state of this centre and scale."""
        shift, log_error, _, _, coupling = output.split(self.sizes, -1)
        found = {
            "target": centre + scale * (direct + shift),
            "variance": (scale * self.first_error * log_error.exp()) ** 2,
        }
        if self.sizes[-1]:
            mix = coupling.unflatten(-1, (self.sizes[0], -1)).tril(-1) + torch.eye(
                self.sizes[0]
            ).to(shift)
            found["mix"] = mix * (scale[..., :, None] / scale[..., None, :])
        return found

    def forward(self, path: Path) -> Proposal:
        grid, law = path.grid, path.initial_law
        hidden, direct = self._read(path)
        output = self.head(hidden)
        if self.start_head is None or law.factor is None:
            start = self._potential(output[:, 0], direct[:, 0], self.centre, self.scale)
        else:
            scale = law.factor.diagonal(0, -2, -1) if law.is_matrix else law.factor
            start = self._potential(
                self.start_head(hidden[:, 0]), 0 * direct[:, 0], law.mean, scale
            )
        # ψ knows of no jump, so it is left out while one lies before the next observation.
        present, is_first_present = grid.upcoming >= 0, grid.upcoming[:, :1] >= 0
        if path.events:
            jumps = path.inputs["jumps"][:, :, 0, 0].T.cumsum(1)
            present = present & (take(jumps, grid.upcoming) == jumps)
            is_first_present = present[:, :1] & (jumps[:, :1] == 0)
        start["present"] = is_first_present.to(path.dtype)
        if not path.dynamics.noise_size:
            return _Potentials(path, start, {})

        # Each step looks to the upcoming observation, whose entry follows the start's.
        entry = take(grid.observed.cumsum(1), grid.upcoming)
        output = take(output, entry)
        steps = self._potential(output, take(direct, entry), self.centre, self.scale)
        _, _, log_memory, log_growth, _ = output.split(self.sizes, -1)
        # Over the wait, the process is taken to forget its state exponentially, which is exact for
        # an Ornstein–Uhlenbeck process. Times here are in typical gaps.
        memory = (log_memory + math.log(_FIRST_MEMORY)).exp()
        lost = -(-(grid.wait / self.gap).to(path.dtype)[..., None] / memory).expm1()
        noisy_time = memory * lost * (1 - lost / 2)
        per_step = torch.where(grid.dt > 0, self.gap / grid.dt, 0).to(path.dtype)[..., None]
        model_error = (0.1 * self.scale * log_growth.exp()) ** 2
        steps |= {
            "variance": steps["variance"] + model_error * noisy_time,
            "kept": 1 - lost,
            "drifting_steps": memory * lost * per_step,
            "noisy_steps": noisy_time * per_step,
            "present": present.to(path.dtype)[..., None],
        }
        return _Potentials(path, start, steps)


class _Potentials(PotentialProposal):
    """``log ψ = −½ Σ (mix · (target − y))² / variance``, ``y`` being the next observed state."""

    def __init__(self, path: Path, start: Tensors, steps: Tensors) -> None:
        super().__init__(start, steps)
        self.transform = path.dynamics.transform

    def condition_start(self, potential: Tensors, law: Law) -> Conditional:
        return _condition(potential, law, law.mean)

    def condition_step(self, potential: Tensors, law: Law, z: Tensor) -> Conditional:
        ahead = law.mean + (law.mean - self.transform.inv(z)) * potential["drifting_steps"]
        return _condition(potential, law, ahead)


def _condition(potential: Tensors, law: Law, expected: Tensor) -> Conditional:
    assert law.factor is not None
    residual, effect, variance = potential["target"] - expected, law.factor, potential["variance"]
    if "mix" in potential:
        mix = potential["mix"]
        residual = matvec(mix, residual)
        effect = mix @ effect if law.is_matrix else mix * effect.unsqueeze(-2)
    is_matrix, weight = law.is_matrix or "mix" in potential, potential["present"]
    if "noisy_steps" in potential:  # the noise of the steps still to come blurs ψ
        variance = (
            variance + ((effect**2).sum(-1) if is_matrix else effect**2) * potential["noisy_steps"]
        )
    weight = weight * variance.rsqrt()
    reach = weight * potential["kept"] if "kept" in potential else weight
    return Conditional.of_residual(
        weight * residual, effect * (reach.unsqueeze(-1) if is_matrix else reach)
    )

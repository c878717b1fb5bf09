"""The ELBO through torchsde's solvers, and its adjoint."""

from typing import Any

import torch
from torch import Tensor

from pyro_sde.dynamics import Diffusion
from pyro_sde.engine import Tensors, captured_by
from pyro_sde.exact import exact_states
from pyro_sde.laws import Law, jacobian, unvalidated
from pyro_sde.paths import Path
from pyro_sde.proposals import Proposal, guide_inputs

from .loop import Noise
from .objective import Objective, Schedule
from .potential import PotentialProposal
from .sensitivities import Substitute


class TorchsdeELBO(Objective):
    """The ELBO (α = 1), with each gap of the data solved by torchsde. It is not compiled.

    torchsde integrates ``½ |u|² dt`` but not ``u · dW``, which is enough for α = 1 alone. Its
    solvers know only drifts, so the guide must be ``PriorGuide`` or have a drift of its own.

    Args:
        method: One of torchsde's Itô solvers: ``"euler"``, ``"milstein"`` or ``"srk"``. The last
            two need a diagonal diffusion whose each entry depends only on its own coordinate.
        adjoint: Whether to solve the adjoint equation backwards over each gap, in place of
            backpropagation. Its gradient agrees with that as ``dt`` shrinks.
        num_particles: Paths for each series.
        beta: See ``Objective``.
        options: For ``torchsde.sdeint``, such as ``adaptive=True``, ``rtol`` and ``atol``.
    """

    def __init__(
        self,
        method: str = "euler",
        adjoint: bool = False,
        num_particles: int = 8,
        beta: float | Schedule = 1.0,
        **options: Any,
    ) -> None:
        super().__init__(num_particles, beta)
        if method not in ("euler", "milstein", "srk"):
            raise ValueError(f"method must be 'euler', 'milstein' or 'srk', not {method!r}.")
        if unknown := set(options) - {"adaptive", "rtol", "atol", "dt_min"}:
            raise TypeError(f"Unknown options {sorted(unknown)}; use adaptive, rtol, atol, dt_min.")
        self.method, self.adjoint, self.options = method, adjoint, options

    def __repr__(self) -> str:
        return f"TorchsdeELBO({self.method!r}, {self.adjoint}, {self.num_particles})"

    def bound(self, path: Path, proposal: Proposal, beta: float) -> Tensor:
        dynamics, grid, count = path.dynamics, path.grid, self.num_particles
        if not isinstance(dynamics, Diffusion) or not dynamics.noise_size:
            raise ValueError(
                "TorchsdeELBO needs an SDE with noise; use RenyiELBO for this process."
            )
        if path.events or dynamics.positive or exact_states(path) is not None:
            raise ValueError(
                "torchsde's solvers cannot jump at events, keep a state positive or hit exact "
                "observations. Use RenyiELBO."
            )
        if isinstance(proposal, PotentialProposal):
            raise ValueError(
                "TorchsdeELBO needs a guide that only shifts the drift, but this one also shrinks "
                "the noise. Use PriorGuide or a hand-written guide, or use RenyiELBO."
            )
        if self.method != "euler":
            _check_separable(dynamics, self.method)
        start = path.start(proposal, Noise.draw(path, count).initial)
        y = torch.cat([start.state, -start.log_ratio[..., None]], -1).flatten(0, 1)
        series = torch.arange(len(path.data)).repeat_interleave(count)
        log_likelihood, ends = torch.zeros_like(y[:, 0]), path.starts[series]
        for time in range(path.data.times.shape[1]):
            landed, steps = (grid.row == time).max(1)
            step = {
                k: x[steps.clamp(max=len(x) - 1)[series], series, 0]
                for k, x in (path.inputs | proposal.inputs).items()
            }
            begins, ends = ends, torch.where(landed[series], path.data.times[series, time], ends)
            with unvalidated():
                if (ends > begins).any():
                    gap = _Gap(
                        path, proposal, step, begins.to(y)[:, None], (ends - begins).to(y)[:, None]
                    )
                    y = self._solve(gap, y, float((ends - begins).max()) / path.dt)
                log_likelihood = log_likelihood + path.log_likelihood(
                    y[:, :-1], step, series, torch.full_like(series, time)
                )
        return (log_likelihood - beta * y[:, -1]).view(-1, count).mean(1)

    def _solve(self, gap: "_Gap", y: Tensor, steps: float) -> Tensor:
        import torchsde

        motion = torchsde.BrownianInterval(
            0.0,
            1.0,
            size=(len(y), gap.g(y.new_zeros(()), y).shape[-1]),
            dtype=y.dtype,
            entropy=int(torch.randint(2**31, ())),  # torch's seed would not reach it otherwise
            levy_area_approximation="space-time" if self.method == "srk" else "none",
        )
        # A hair longer, so that rounding cannot leave a last sliver of a step.
        dt = (1 + 1e-6) / max(1, -int(-(steps - 1e-3) // 1))
        solve, options = (
            torchsde.sdeint,
            self.options | {"bm": motion, "method": self.method, "dt": dt},
        )
        if self.adjoint and torch.is_grad_enabled():
            solve, options = torchsde.sdeint_adjoint, options | {"adjoint_params": gap.expose(y)}
        return solve(gap, y, y.new_tensor([0.0, 1.0]), **options)[-1]


def _check_separable(dynamics: Diffusion, method: str) -> None:
    probe = dynamics.probe
    if not dynamics.is_matrix:
        _, slopes = jacobian(lambda z: dynamics.scale(z, probe.step), probe.z)
        if not (slopes - slopes.diagonal(0, -2, -1).diag_embed()).any():
            return
    raise ValueError(
        f"method={method!r} needs a diagonal diffusion whose each entry depends only on its own "
        "coordinate; torchsde would silently lose its order. Use method='euler'."
    )


class _Gap(torch.nn.Module):
    """One gap of every series on a clock from 0 to 1, since torchsde has one for the batch.

    The last coordinate adds up the guide's divergence from the model.
    """

    sde_type = "ito"

    def __init__(
        self, path: Path, proposal: Proposal, step: Tensors, begins: Tensor, length: Tensor
    ) -> None:
        super().__init__()
        assert isinstance(path.dynamics, Diffusion)
        self.model, self.source = path.dynamics, proposal.source
        self.step, self.begins, self.length = step, begins, length
        self.noise_type = "general" if self.model.is_matrix else "diagonal"
        self.reading = Substitute([], [])

    def expose(self, y: Tensor) -> list[Tensor]:
        """What the adjoint must differentiate: aliases, so that none is a function of another."""
        time = y.new_zeros(())
        found = captured_by(lambda y: [self.f(time, y), self.g(time, y)], y.detach())
        captured = [x for x in found if x.requires_grad]
        aliases = [x.view_as(x) for x in captured]
        self.reading = Substitute(captured, aliases)
        return aliases

    def f(self, clock: Tensor, y: Tensor) -> Tensor:
        z, now = y[:, :-1], {"t": self.begins + clock * self.length}
        with self.reading, unvalidated():
            drift, cost = self.model.velocity(z, self.step | now), torch.zeros_like(y[:, :1])
            if self.source is not None:
                assert isinstance(self.source.dynamics, Diffusion)
                wanted = self.source.dynamics.velocity(z, guide_inputs(self.step) | now)
                law = Law(z, self.model.scale(z, self.step | now))
                push, unreachable = self.model.steer(law, drift, wanted, 1.0)
                if unreachable.any():
                    raise ValueError("The guide's drift leaves the range of the diffusion.")
                drift, cost = wanted, 0.5 * (push**2).sum(-1, True)
        return torch.cat([drift, cost], -1) * self.length

    def g(self, clock: Tensor, y: Tensor) -> Tensor:
        with self.reading, unvalidated():
            scale = self.model.scale(
                y[:, :-1], self.step | {"t": self.begins + clock * self.length}
            )
        scale = torch.cat([scale, torch.zeros_like(scale[:, :1])], 1)
        return scale * self.length.sqrt().view(-1, *[1] * (scale.dim() - 1))

"""The guide of Yudin's thesis (2020): an ODE-GRU for the first state, and a drift of its own."""

from collections.abc import Callable

import pyro.distributions as dist
import torch
from torch import Tensor, nn

from pyro_sde.dynamics import Diffusion
from pyro_sde.engine import Tensors, scan
from pyro_sde.grid import take
from pyro_sde.inputs import for_scan
from pyro_sde.paths import Path
from pyro_sde.processes import SDE
from pyro_sde.proposals import Proposal

from .guide import Guide
from .joint import Program

_CONTEXT_FROM = 3  # observations


def _network(inputs: int, hidden: int, outputs: int, unit: type[nn.Module]) -> nn.Sequential:
    return nn.Sequential(nn.Linear(inputs, hidden), unit(), nn.Linear(hidden, outputs))


class DriftGuide(Guide):
    """Paths follow ``dz = h(z, t, context) dt + G dW``, for a free network ``h``.

    The context comes from the first three observations alone. Later ones act only through the first
    state, which a backward ODE-GRU encodes. This guide cannot shrink the noise, so it biases a
    fitted diffusion. Without diffusion, paths follow the model's drift.

    Args:
        model: The model. Its state should be of order 1, with noise in all directions or none.
        hidden_size: Of each network.
        context_size: Of the context.
        reads: The share of each series' observations that is encoded; ½ trains to extrapolate.
        sites: See ``Guide``.
    """

    def __init__(
        self,
        model: Program,
        hidden_size: int = 32,
        context_size: int = 3,
        reads: float = 1.0,
        sites: Callable[[Program], Program] | None = None,
    ) -> None:
        super().__init__(model, sites)
        if not 0 < reads <= 1:
            raise ValueError(f"reads must be above 0 and at most 1, not {reads}.")
        self.hidden_size, self.context_size, self.reads = hidden_size, context_size, reads
        self.posteriors = nn.ModuleList()
        self.names: list[str] = []

    def set_up(self, path: Path) -> None:
        if (
            not isinstance(path.dynamics, Diffusion)
            or 0 < path.dynamics.noise_size < path.state_size
        ):
            raise ValueError(
                f"DriftGuide needs {path.name!r} to be an SDE with noise in all directions or "
                "none. Use GRUGuide."
            )
        self.posteriors.append(_Posterior(path, self.hidden_size, self.context_size).to(path.dtype))
        self.names.append(path.name)

    def propose(self, path: Path) -> Proposal:
        return self.posteriors[self.names.index(path.name)](path, self.reads)


class GRUCell(nn.Module):
    """Algorithm 2: a GRU update whose gates and candidate are each a network of ``[h, x]``."""

    def __init__(self, size: int, channels: int, hidden: int) -> None:
        super().__init__()
        self.read = nn.Linear(channels, 3 * hidden)  # the x half of the three first layers
        self.first = nn.ModuleList(nn.Linear(size, hidden, bias=False) for _ in range(3))
        self.second = nn.ModuleList(nn.Linear(hidden, size) for _ in range(3))

    def forward(self, h: Tensor, read: Tensor) -> Tensor:
        """``read`` is ``self.read(x)``, which is quicker for all times at once."""

        def network(i: int, state: Tensor) -> Tensor:
            return self.second[i]((self.first[i](state) + read.chunk(3, -1)[i]).tanh())

        gate, reset = network(0, h).sigmoid(), network(1, h).sigmoid()
        return (1 - gate) * network(2, reset * h) + gate * h


class ODEGRU(nn.Module):
    """Algorithm 3: from the last observation back, a ``GRUCell`` at each and an ODE in between."""

    def __init__(self, state: int, channels: int, context: int, hidden: int) -> None:
        super().__init__()
        self.cell, self.state = GRUCell(2 * state, channels, hidden), state
        self.field = _network(2 * state + 1 + context, hidden, 2 * state, nn.Tanh)

    def forward(
        self, values: Tensor, present: Tensor, times: Tensor, context: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The first state's mean and scale, ``[series, state]``.

        Args:
            values: ``[series, time, channel]``, finite.
            present: ``[series, time]``.
            times: ``[series, 1 + time]``, beginning with the first state's.
            context: ``[series, context]``.
        """

        def step(carry: Tensors, x: Tensors) -> tuple[Tensors, Tensors]:
            h = torch.where(x["present"], self.cell(carry["h"], x["read"]), carry["h"])
            return {"h": h + self.field(torch.cat([h, x["t"], x["context"]], -1)) * x["dt"]}, {}

        has_begun = present.flip(1).cumsum(1).flip(1) > 0
        columns = {"present": present, "t": times[:, 1:], "dt": -times.diff() * has_begun}
        inputs = {key: for_scan(x[..., None]) for key, x in columns.items()}
        inputs |= {
            "read": for_scan(self.cell.read(values)),
            "context": context[None, :, None],
        }
        zeros = values.new_zeros(len(values), 1, self.state)
        h = scan(step, {"h": torch.cat([zeros, zeros + 1], -1)}, inputs, reverse=True)[0]["h"][:, 0]
        return h[:, : self.state], h[:, self.state :].abs()


class _Posterior(nn.Module):
    """For one path. As in the thesis, it counts time so that a series lasts 1."""

    span: Tensor

    def __init__(self, path: Path, hidden: int, context: int) -> None:
        super().__init__()
        channels, state = len(path.data.channels), path.state_size
        self.register_buffer("span", torch.tensor(path.data.scales.span))
        self.context = _network(_CONTEXT_FROM * channels, hidden, context, nn.Softplus)
        self.encoder = ODEGRU(state, channels, context, hidden)
        self.drift = _network(state + 1 + context, hidden, state, nn.Softplus)

    def forward(self, path: Path, reads: float) -> Proposal:
        data, law = path.data, path.initial_law
        counts, values = data.observed.cumsum(1), data.values.to(path.dtype).nan_to_num()
        present = data.observed & (counts <= (reads * counts[:, -1:]).floor().clamp(min=1))
        wanted = torch.arange(1, _CONTEXT_FROM + 1).minimum(present.sum(1, keepdim=True))
        context = self.context(take(values, torch.searchsorted(counts, wanted)).flatten(1))
        initial: object = law.mean
        if law.factor is not None:
            times = torch.cat([path.starts[:, None], data.times], 1) - path.starts[:, None]
            mean, scale = self.encoder(
                values, present, (times.clamp(min=0) / self.span).to(values), context
            )
            initial = dist.TransformedDistribution(
                dist.Normal(mean, scale), law.transform
            ).to_event(1)

        def drift(t: Tensor, z: Tensor, context: Tensor, start: Tensor) -> Tensor:
            return self.drift(torch.cat([z, (t - start) / self.span, context], -1)) / self.span

        inputs = {"context": context, "start": path.starts}
        has_noise = path.dynamics.noise_size > 0
        process = SDE(drift if has_noise else lambda t, z: 0 * z, None, initial)  # type: ignore[arg-type]
        dt = path.dt * data.scales.refinement
        source = Path(path.name, process, data, path.plate, dt, path.starts, inputs, None)
        return (
            Proposal.following(source, path) if has_noise else Proposal(initial=source.initial_law)
        )

"""A Markov chain with a deterministic memory, as in a recurrent sequential VAE."""

from collections.abc import Mapping

import torch
from torch import Tensor

from .dynamics import Chain
from .emission import Emission
from .engine import Tensors
from .inputs import MEMORY, Bound
from .laws import Law
from .probe import Probe
from .processes import Markov
from .proposals import Draw, Proposal


class Recurrent(Chain):
    """Its particles are ``[z | h | x]``, so that whatever copies or extends them keeps all three.

    ``h`` is the memory from before ``z``, and ``x`` a draw of the emission, or NaN if none was
    needed. A bare ``z`` stands for one with the first memory.

    Attributes:
        emission: Set once it is declared.
    """

    emission: Emission

    def __init__(
        self, process: Markov, inputs: Mapping[str, object], probe: Probe, jump: Bound | None
    ) -> None:
        super().__init__(process, inputs, probe, jump)
        assert process.memory is not None
        self.remember = process.memory
        self.sizes = [probe.z.shape[1], probe.step[MEMORY].shape[1], probe.step["fed"].shape[1]]
        with torch.no_grad():
            found = self.remember(probe.step[MEMORY], probe.z, probe.step["fed"].nan_to_num())
        if getattr(found, "shape", None) != probe.step[MEMORY].shape:
            raise ValueError(
                f"memory(h, z, x) must give a tensor shaped like h, [batch, {self.sizes[1]}]."
            )

    def begin(self, z: Tensor, inputs: Tensors) -> Tensor:
        if z.shape[-1] > self.sizes[0]:
            return z
        h = inputs[MEMORY][0].expand(*z.shape[:2], -1)
        return torch.cat([z, h, z.new_full((*z.shape[:2], self.sizes[2]), torch.nan)], -1)

    def unpack(self, state: Tensor, step: Tensors) -> tuple[Tensor, Tensors]:
        if state.shape[-1] == self.sizes[0]:
            return state, step
        z, h, _ = state.split(self.sizes, -1)
        return z, step | {MEMORY: h}

    def drawn(self, state: Tensor) -> Tensor | None:
        return state[..., -self.sizes[2] :] if state.shape[-1] > self.sizes[0] else None

    def recall(self, z: Tensor, step: Tensors) -> Tensors:
        if "x" not in step:
            return step
        return step | {
            MEMORY: torch.where(
                step["dt"] > 0, self.remember(step[MEMORY], z, step["x"]), step[MEMORY]
            )
        }

    def _opened(self, state: Tensor, step: Tensors) -> tuple[Tensor, Tensors]:
        """With the value that the memory is fed: the observed one, or else the one drawn."""
        z, step = self.unpack(state, step)
        if (drawn := self.drawn(state)) is None:
            return z, step
        x = torch.where(step["fed"].isnan(), drawn, step["fed"])
        return z, step | {"x": torch.where(x.isnan(), 0, x)}  # NaN only where no time passes

    def law(self, z: Tensor, step: Tensors) -> Law:
        z, step = self._opened(z, step)
        z = self.jumped(z, step)
        return self.flow(z, self.recall(z, step))

    def advance(
        self, z: Tensor, step: Tensors, proposal: Proposal, nudge: Tensor | None = None
    ) -> Draw:
        z, step = self._opened(z, step)
        noise, spare = step["noise"][:, : self.sizes[0]], step["noise"][:, self.sizes[0] :]
        draw = super().advance(z, step | {"noise": noise}, proposal, nudge)
        step = self.recall(self.jumped(z, step), step)
        x = torch.full_like(step["fed"], torch.nan)
        if spare.shape[-1]:
            x = self.emission.draw(draw.state, step, spare)
        return draw._replace(state=torch.cat([draw.state, step[MEMORY], x], -1))

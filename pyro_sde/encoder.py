"""A GRU that reads each series backwards."""

import torch
from torch import Tensor, nn

from .engine import Tensors, scan
from .inputs import for_scan


class BackwardGRU(nn.Module):
    """``torch.nn.GRU``'s recurrence, run from the last time to the first on the compiled engine."""

    def __init__(self, input_size: int, hidden_size: int) -> None:
        super().__init__()
        self.read = nn.Linear(input_size, 3 * hidden_size)
        self.recur = nn.Linear(hidden_size, 3 * hidden_size)

    def forward(self, features: Tensor, present: Tensor) -> Tensor:
        """``[series, time, hidden]``: a summary of each time and all later ones.

        Args:
            features: ``[series, time, input]``, finite.
            present: ``[series, time]``; times where this is false are skipped.
        """

        # Wide features are cheaper to read in one product over all times; narrow ones are cheaper
        # to read at each step than to store once read.
        read_ahead = self.read.in_features > self.recur.in_features

        def step(carry: Tensors, inputs: Tensors) -> tuple[Tensors, Tensors]:
            h, x = carry["h"], inputs["x"]
            new, old = (x if read_ahead else self.read(x)).chunk(3, -1), self.recur(h).chunk(3, -1)
            reset, keep = (new[0] + old[0]).sigmoid(), (new[1] + old[1]).sigmoid()
            candidate = (new[2] + reset * old[2]).tanh()
            h = torch.where(inputs["present"], candidate + keep * (h - candidate), h)
            return {"h": h}, {"h": h}

        x = for_scan(self.read(features) if read_ahead else features)
        inputs = {"x": x, "present": for_scan(present[..., None])}
        first = features.new_zeros(len(features), 1, self.recur.in_features)
        return scan(step, {"h": first}, inputs, reverse=True)[1]["h"].squeeze(2).transpose(0, 1)

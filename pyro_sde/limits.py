"""The largest inputs that are taken. Larger ones are refused before memory is spent on them."""

from typing import NamedTuple


class Limit(NamedTuple):
    most: int
    unit: str

    def check(self, count: float, subject: str, remedy: str) -> None:
        if not count <= self.most:
            raise ValueError(
                f"{subject} {min(count, 1e30):,.0f} {self.unit}, over the limit of {self.most:,}. "
                f"{remedy}"
            )


# Series count as long as the longest, since that is how they are held.
CELLS = Limit(200_000_000, "cells")
STEPS = Limit(20_000_000, "solver steps")
STATES = Limit(50_000_000, "numbers at each step")
KEPT = Limit(500_000_000, "numbers")
DRAWS = Limit(1_000_000, "draws")
TEXT = Limit(500_000_000, "bytes")
WORKBOOK = Limit(200_000_000, "bytes")
SHEET = Limit(5_000_000, "cells")
FRAMES = Limit(1_000_000, "frames")

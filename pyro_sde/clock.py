"""Dates and durations as the numbers that a model sees, and back."""

from __future__ import annotations

import warnings
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from torch import Tensor

from .arrays import is_ragged

if TYPE_CHECKING:
    import pandas as pd

UNITS = {"s": 1, "min": 60, "h": 3600, "d": 86_400, "w": 604_800, "y": 31_557_600}  # in seconds


def _moments(times: Any) -> pd.DatetimeIndex | pd.TimedeltaIndex | None:
    """``times``, flattened, unless they are numbers."""
    if isinstance(times, Tensor) or np.asarray(times).dtype.kind not in "mMOUS":
        return None
    import pandas as pd

    found: Any = pd.Index(times if np.ndim(times) == 1 else np.ravel(times)).infer_objects()
    if isinstance(found, pd.PeriodIndex):
        return found.to_timestamp()
    if isinstance(found, pd.DatetimeIndex | pd.TimedeltaIndex):
        return found
    try:
        return None if found.dtype.kind in "iuf" else pd.to_datetime(found, format="ISO8601")
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"Times must be numbers, or dates such as '2024-01-31', but start with {found[0]!r}."
        ) from error


@dataclass(frozen=True)
class Clock:
    """Counts ``unit``s from ``origin``.

    Attributes:
        origin: An ISO date, or None where the times are durations.
        unit: A key of ``UNITS``; a year is 365.25 days.
        zone: Of the dates, if they had one. They are counted in UTC.
    """

    origin: str | None
    unit: str = "d"
    zone: str | None = None

    def __post_init__(self) -> None:
        if self.unit not in UNITS:
            raise ValueError(f"unit must be one of {list(UNITS)}, not {self.unit!r}.")

    @classmethod
    def of(cls, times: Any, unit: str | None) -> Clock | None:
        """One that starts at midnight before the first of ``times``; None if they are numbers."""
        rows: list[Any] = [_moments(row) for row in (times if is_ragged(times) else [times])]
        rows = [row for row in rows if row is not None and row.notna().any()]
        if not rows:
            if unit is not None:
                raise ValueError("unit= is for dates and durations, but these times are numbers.")
            return None
        if rows[0].dtype.kind == "m":
            return cls(None, unit or "h")
        first = min(row.min() for row in rows)
        return cls(first.strftime("%Y-%m-%d"), unit or "d", first.tz and str(first.tz))

    @property
    def _zero(self) -> Any:
        return np.datetime64(self.origin, "us") if self.origin else np.timedelta64(0, "us")

    def numbers(self, times: Any) -> Any:
        """``times`` as numbers, in their own shape. Numbers stay as they are."""
        if is_ragged(times):
            return [self.numbers(row) for row in times]
        found: Any = _moments(times)
        if found is None:
            return times
        if (found.dtype.kind == "M") != bool(self.origin):
            raise ValueError(f"These times must be {'dates' if self.origin else 'durations'}.")
        if getattr(found, "tz", None):
            if self.zone is None:
                raise ValueError("These dates have a time zone, but the data's have none.")
            found = found.tz_convert(None)
        elapsed = found.as_unit("us").to_numpy() - self._zero
        return (elapsed / np.timedelta64(UNITS[self.unit], "s")).reshape(np.shape(times))

    def moments(self, numbers: Any) -> np.ndarray:
        """The reverse of ``numbers``, with NaT for NaN."""
        microseconds = np.round(np.asarray(numbers, np.float64) * (UNITS[self.unit] * 1e6))
        return self._zero + microseconds.astype("timedelta64[us]")

    def following(self, pattern: Tensor, last: Tensor, count: int) -> np.ndarray | None:
        """``[series, count]``: more months, working days or the like, if ``pattern`` has them."""
        import pandas as pd

        dates = pd.DatetimeIndex(self.moments(pattern))
        with warnings.catch_warnings(action="ignore"):  # that it will give an offset, not a name
            period = pd.infer_freq(dates) if len(dates) > 2 else None
        if period is None:
            return None
        offset: Any = pd.tseries.frequencies.to_offset(period)
        rows = [
            pd.date_range(x + offset, periods=count, freq=offset)
            for x in pd.DatetimeIndex(self.moments(last))
        ]
        return np.stack(self.numbers(rows))


def on_clock(times: Any, clock: Clock | None) -> Any:
    """Times that a user gave for data with this clock, as numbers."""
    if clock is None and Clock.of(times, None):
        raise ValueError("These times are dates or durations, but the data's are numbers.")
    return times if clock is None else clock.numbers(times)

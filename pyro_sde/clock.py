"""Dates and durations as the numbers that a model sees, and back."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from .arrays import is_ragged

# Each unit's name and seconds; a month's are only its mean.
UNITS = {
    "s": ("seconds", 1),
    "min": ("minutes", 60),
    "h": ("hours", 3600),
    "d": ("days", 86_400),
    "w": ("weeks", 604_800),
    "mo": ("months", 2_629_800),
    "y": ("years", 31_557_600),
}
DURATION = r"-?(\d+ days? \+?)?\d+:\d\d(:\d\d(\.\d+)?)?"


def read_durations(text: Any) -> Any:
    """From a pandas column of text that matches ``DURATION``."""
    import pandas as pd

    return pd.to_timedelta(text.where(text.str.count(":") > 1, text + ":00"))


def _moments(times: Any) -> Any:
    """``times``, flattened into a pandas index, or None if they are numbers."""
    if isinstance(times, Tensor) or np.asarray(times).dtype.kind not in "mMOUS":
        return None
    import pandas as pd

    found: Any = pd.Index(times if np.ndim(times) == 1 else np.ravel(times)).infer_objects()
    if isinstance(found, pd.PeriodIndex):
        return found.to_timestamp()
    if found.dtype.kind in "mMiuf":
        return found if found.dtype.kind in "mM" else None
    try:
        if found.astype(str).str.fullmatch(DURATION).all():
            return read_durations(found.astype(str))
        return pd.to_datetime(found, format="ISO8601")
    except (TypeError, ValueError) as error:
        raise ValueError(
            "Times must be numbers, durations such as '1:30', or dates such as '2024-01-31', but "
            f"start with {found[0]!r}."
        ) from error


@dataclass(frozen=True)
class Clock:
    """Counts ``unit``s from ``origin``.

    Attributes:
        origin: An ISO date, or None where the times are durations.
        unit: A key of ``UNITS``. Months are the calendar's, and a year is 365.25 days.
        zone: Of the dates, if they had one.
        counted_in: UTC, or for whole days their own zone, so that each is as long as the next.
        lag: The days after the first of a month at which it is taken to begin; -1 for its end.
    """

    origin: str | None
    unit: str = "d"
    zone: str | None = None
    counted_in: str = "UTC"
    lag: int = 0

    def __post_init__(self) -> None:
        if self.unit not in UNITS or (self.unit == "mo" and not self.origin):
            raise ValueError(
                f"unit must be one of {list(UNITS)}, with 'mo' only for dates, not {self.unit!r}."
            )

    def __str__(self) -> str:
        return UNITS[self.unit][0] + (f" since {self.origin}" if self.origin else "")

    @classmethod
    def of(cls, times: Any, unit: str | None) -> Clock | None:
        """One that starts at midnight before the first of ``times``; None if they are numbers."""
        rows = [_moments(row) for row in (times if is_ragged(times) else [times])]
        rows = [row.dropna() for row in rows if row is not None and row.notna().any()]
        if not rows:
            if unit is not None:
                raise ValueError("unit= is for dates and durations, but these times are numbers.")
            return None
        if rows[0].dtype.kind == "m":
            return cls(None, unit or "h")
        if len({str(row.tz) for row in rows}) > 1:
            raise ValueError("The dates of all series must be in one time zone, or in none.")
        dates = rows[0].append(rows[1:]).unique()
        first, are_days = dates.min(), (dates == dates.normalize()).all()
        lag = -1 if dates.is_month_end.all() else min(first.day, 28) - 1
        are_months = are_days and len(dates) > 2 and (lag < 0 or (dates.day == lag + 1).all())
        zone, unit = dates.tz and str(dates.tz), unit or ("mo" if are_months else "d")
        counted_in = zone if zone and are_days else "UTC"
        return cls(str(first.date()), unit, zone, counted_in, lag * (unit == "mo"))

    @property
    def _zero(self) -> Any:
        return np.datetime64(self.origin, "us") if self.origin else np.timedelta64(0, "us")

    def _month(self, count: Any) -> Any:
        """When the month that is ``count`` after the origin's begins."""
        lag = np.timedelta64(self.lag, "D")
        return ((self._zero - lag).astype("M8[M]") + count.astype("m8[M]")).astype("M8[us]") + lag

    def numbers(self, times: Any) -> Any:
        """``times`` as numbers, in their own shape. Numbers stay as they are."""
        if is_ragged(times):
            return [self.numbers(row) for row in times]
        if (found := _moments(times)) is None:
            return times
        if (found.dtype.kind == "M") != bool(self.origin):
            raise ValueError(f"These times must be {'dates' if self.origin else 'durations'}.")
        if getattr(found, "tz", None):
            if self.zone is None:
                raise ValueError("These dates have a time zone, but the data's have none.")
            found = found.tz_convert(self.counted_in).tz_localize(None)
        moments = found.as_unit("us").to_numpy().reshape(np.shape(times))
        if self.unit != "mo":
            return (moments - self._zero) / np.timedelta64(UNITS[self.unit][1], "s")
        lag = np.timedelta64(self.lag, "D")
        whole = (moments - lag).astype("M8[M]") - (self._zero - lag).astype("M8[M]")
        start, end = self._month(whole), self._month(whole + 1)
        return whole / np.timedelta64(1, "M") + (moments - start) / (end - start)

    def moments(self, numbers: Any) -> Any:
        """The reverse of ``numbers``, with NaT for NaN. Dates are in the zone ``counted_in``."""
        numbers, start, length = np.asarray(numbers, float), self._zero, UNITS[self.unit][1] * 1e6
        if self.unit == "mo":
            whole = np.floor(numbers)
            numbers, start = numbers - whole, self._month(whole)
            length = (self._month(whole + 1) - start) / np.timedelta64(1, "us")
        return start + np.round(numbers * length).astype("m8[us]")

    def working_days(self, pattern: Tensor, last: Tensor, count: int) -> np.ndarray | None:
        """``[series, count]``: more of them, if the times of ``pattern`` skip weekends."""
        moments = self.moments(pattern.unique())
        days = moments.astype("M8[D]") if self.origin else None
        if days is None or len(days) < 8 or np.median(np.diff(days).astype(int)) != 1:
            return None
        if not np.is_busday(days).all():
            return None
        latest = self.moments(last)[:, None]
        day = latest.astype("M8[D]")
        return np.busday_offset(day, np.arange(1, count + 1)) + (latest - day)


def on_clock(times: Any, clock: Clock | None) -> Any:
    """Times that a user gave for data with this clock, as numbers. Tensors are on it already."""
    rows = times if is_ragged(times) else [times]
    given = [row for row in rows if not isinstance(row, Tensor) and np.size(row)]
    if clock is None and any(_moments(row) is not None for row in given):
        raise ValueError("These times are dates or durations, but the data's are numbers.")
    if clock and clock.origin and any(_moments(row) is None for row in given):
        raise ValueError("These times are numbers, but the data's are dates, such as '2024-01-31'.")
    return times if clock is None else clock.numbers(times)

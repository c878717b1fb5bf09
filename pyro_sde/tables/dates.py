"""Read a column of times: numbers, dates or durations."""

import pandas as pd

from pyro_sde.clock import DURATION, read_durations

from .cells import as_text, numbers, refuse, try_numbers

_FIELDS = r"^(\d{1,4})[-/.] ?(\d{1,2})[-/.] ?(\d{1,4})((?:[ T,].*)?)$"
_ZONED = r".*:\d\d(\.\d+)? ?(Z|UTC|GMT|[+-]\d\d(:?\d\d)?)"
# Without a year and a month, a lenient parser would invent them.
_WORDY = r"(?i).*[a-z]{3}.*\b\d{4}\b.*|\d{4}[- ]?([a-z]{3}.*|q[1-4])|\d\d?[- ][a-z]{3}[- ]\d\d"
_MONTH = r"\d{4}[-/]\d\d?"
_REMEDY = "Write dates as 2024-01-31, or pass date_format=, such as '%d/%m/%Y'."


def read_times(column: pd.Series, decimal: str, date_format: str | None) -> pd.Index:
    if isinstance(column.dtype, pd.PeriodDtype):
        column = column.dt.to_timestamp()
    refuse(column, as_text(column) == "", "is not a finite time. Correct that row.")
    if column.dtype.kind in "mM":
        return pd.Index(column)
    text, (found, other) = as_text(column), try_numbers(column, decimal)
    if date_format is not None:
        dates = pd.to_datetime(text, format=date_format, errors="coerce", utc="%z" in date_format)
        refuse(column, dates.isna(), f"does not fit date_format={date_format!r}. Correct either.")
        return pd.Index(dates)
    if other.mean() > 0.5:
        return pd.Index(
            read_durations(text) if text.str.fullmatch(DURATION).all() else _dates(text)
        )
    found = numbers(column, decimal, "Give all times as numbers, or all as dates.")
    if ((found > 18e6) & (found < 22e6) & (found % 1 == 0)).all():
        days = pd.to_datetime(found.astype(int).astype(str), format="%Y%m%d", errors="coerce")
        return days if days.notna().all() else pd.Index(found)
    return pd.Index(found)


def _dates(text: pd.Series) -> pd.Series:
    """The one order of day, month and year that fits every cell."""
    zoned = text.str.fullmatch(_ZONED)
    refuse(text, zoned != zoned.iloc[0], "differs from the first row in having a time zone.")
    fields = text.str.extract(_FIELDS)
    is_numeric = fields[0].notna()
    is_clear = is_numeric | text.str.fullmatch(_WORDY) | text.str.fullmatch(_MONTH)
    refuse(text, ~is_clear, f"is neither a number nor a date with its year. {_REMEDY}")
    first, second, third, rest = (fields[i].fillna("1") for i in range(4))
    leads = first.str.len() == 4

    def read(year: pd.Series, month: pd.Series, day: pd.Series) -> pd.Series:
        year, month, day = (
            year.mask(leads, first),
            month.mask(leads, second),
            day.mask(leads, third),
        )
        century = (year.astype(int) < 69).map({True: "20", False: "19"})
        year = year.mask(year.str.len() == 2, century + year)
        iso = year + "-" + month.str.zfill(2) + "-" + day.str.zfill(2) + rest.str.lstrip(",")
        possible = (year.str.len() == 4) & month.astype(int).between(1, 12) & (day.str.len() < 3)
        cells = iso.where(possible).where(is_numeric, text)
        return pd.to_datetime(cells, format="mixed", errors="coerce", utc=bool(zoned.iloc[0]))

    orders = [(third, second, first), (third, first, second), (first, second, third)]
    readings = [read(*order) for order in orders[: 3 if (is_numeric & ~leads).any() else 1]]
    best = min(readings, key=lambda dates: dates.isna().sum())
    refuse(text, best.isna(), f"is not a date, in the order of the other rows. {_REMEDY}")
    for other in readings:
        if other.notna().all():
            refuse(text, other != best, f"could have its day or its month first. {_REMEDY}")
    if best.max().year - best.min().year > 50:
        refuse(text, ~text.str.contains(r"\d{4}"), f"could be in either century. {_REMEDY}")
    return best

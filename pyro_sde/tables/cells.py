"""Find a table's columns, and read their cells as numbers."""

from collections.abc import Hashable, Iterable

import numpy as np
import pandas as pd

_MISSING = ("", "na", "n/a", "n.a.", "#n/a", "nan", "<na>", "null", ".")
_BINARY = {"true": "1", "yes": "1", "false": "0", "no": "0"}
_GROUPED = r"[+-]?[1-9]\d{0,2}[.,]\d{3}"  # 1,234: a thousand, or just over one?


def fold(name: Hashable) -> str:
    return " ".join(str(name).split()).casefold()


def find(wanted: Hashable, columns: Iterable[Hashable], argument: str) -> Hashable:
    """A column's name as the table spells it, whatever the letter case and spacing."""
    names = list(columns)
    found = [name for name in names if name == wanted]
    found = found or [name for name in names if fold(name) == fold(wanted)]
    if len(found) != 1:
        raise ValueError(
            f"{argument}={wanted!r} must name exactly one column, but the columns are {names}."
        )
    return found[0]


def refuse(column: pd.Series, bad: pd.Series | np.ndarray, problem: str) -> None:
    """Raise for the first cell that is ``bad``, if there is one."""
    if bad.any():
        cells = column[np.asarray(bad, bool)]
        place = f"{column.index.name or 'row'} {cells.index[0]}"
        raise ValueError(f"Column {column.name!r}, {place}: {str(cells.iloc[0])[:60]!r} {problem}")


def as_text(column: pd.Series) -> pd.Series:
    """Trimmed, and empty where missing."""
    text = column.astype("string").fillna("").str.strip()
    return text.mask(text.str.lower().isin(_MISSING), "")


def try_numbers(column: pd.Series, decimal: str) -> tuple[np.ndarray, np.ndarray]:
    """The numbers, NaN where there is none, and which cells hold something else."""
    if pd.api.types.is_numeric_dtype(column):
        return column.to_numpy(np.float64, na_value=np.nan), np.zeros(len(column), bool)
    text = as_text(column).str.replace("\N{MINUS SIGN}", "-").str.lower()
    text = text.replace(_BINARY) if text.isin(list(_BINARY)).any() else text
    text = text.str.translate(str.maketrans(",.", ".,")) if decimal == "," else text
    is_number = text.str.fullmatch(r"[+-]?(([0-9]+\.?[0-9]*|\.[0-9]+)(e[+-]?[0-9]+)?|inf)")
    found = text.where(is_number, "nan").to_numpy(object).astype(np.float64)
    return found, (~is_number & (text != "")).to_numpy(bool)


def numbers(column: pd.Series, decimal: str, remedy: str = "Correct the cell.") -> np.ndarray:
    found, other = try_numbers(column, decimal)
    refuse(column, other, f"is not a plain number with {decimal!r} as its decimal mark. {remedy}")
    refuse(column, np.isinf(found), "is not finite. Correct the cell, or leave it empty.")
    return found


def measurements(
    column: pd.Series, decimal: str, is_censored: bool
) -> tuple[np.ndarray, np.ndarray]:
    """The values or limits, and -1 for a cell such as ``<0.1``, 1 for ``>9``, and otherwise 0."""
    sides: np.ndarray = np.zeros(len(column))
    if not pd.api.types.is_numeric_dtype(column):
        text = as_text(column)
        text = text.mask(text.isin(["None", "none", "NONE"]), "")  # elsewhere, it may be a level
        is_limit = text.str.match(r"[<>]\s*[-+.,\d]").to_numpy(bool)
        refuse(
            column,
            is_limit & (not is_censored),
            f"is a limit, not a value. To fit it as censored, pass censored=[{column.name!r}].",
        )
        sides = is_limit * np.where(text.str.startswith("<").to_numpy(bool), -1.0, 1.0)
        column = text.mask(is_limit, text.str[1:]) if is_limit.any() else text
    remedy = (
        "Correct the cell (a limit is written like <0.1), or if the column is no measurement, name "
        "it in covariates= or events=, or list those that are in channels=."
    )
    return numbers(column, decimal, remedy), sides


def decimal_mark(columns: list[pd.Series], expects_comma: bool) -> str:
    """The one that most cells use. ``expects_comma`` makes 1.234 ambiguous too."""
    texts = [as_text(x).str.lstrip("<> ") for x in columns if not pd.api.types.is_numeric_dtype(x)]
    marked = {
        mark: [x[x.str.fullmatch(rf"[-+−]?\d*[{mark}]\d+([eE][+-]?\d+)?")] for x in texts]
        for mark in ".,"
    }
    mark = max(marked, key=lambda mark: sum(map(len, marked[mark])))
    if (mark == "," or expects_comma) and all(
        x.str.fullmatch(_GROUPED).all() for x in marked[mark]
    ):
        for cells in marked[mark]:
            refuse(
                cells,
                cells.notna(),
                f"has a {mark!r} that could mark decimals or thousands. Pass decimal={mark!r}, or "
                "save the file without thousands separators.",
            )
    return mark

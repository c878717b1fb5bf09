"""Read a ``TimeSeries`` from tables as people keep them."""

from .files import read_csv, read_table
from .frames import Layout, from_frame, from_xarray

__all__ = ["Layout", "from_frame", "from_xarray", "read_csv", "read_table"]

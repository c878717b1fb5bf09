"""Read a ``TimeSeries`` from tables as people keep them."""

from .files import read_csv, read_table
from .frames import Layout, from_frame, from_xarray
from .mocap import Skeleton, read_mocap

__all__ = [
    "Layout",
    "Skeleton",
    "from_frame",
    "from_xarray",
    "read_csv",
    "read_mocap",
    "read_table",
]

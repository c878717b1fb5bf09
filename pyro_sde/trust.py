"""Spare a model that is run again and again most of its checks, once it has passed them."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_RECHECK = 32  # runs
_is_trusted: ContextVar[bool] = ContextVar("is_trusted", default=False)


def is_trusted() -> bool:
    return _is_trusted.get()


@contextmanager
def trusting(trusts: bool) -> Iterator[None]:
    token = _is_trusted.set(trusts)
    try:
        yield
    finally:
        _is_trusted.reset(token)


class Trust:
    """A context for each run of the same programs."""

    def __init__(self) -> None:
        self.programs: tuple[object, ...] = ()
        self.passes = 0

    @contextmanager
    def __call__(self, *programs: object) -> Iterator[None]:
        if programs != self.programs:
            self.programs, self.passes = programs, 0
        with trusting(self.passes > 1 and self.passes % _RECHECK > 0):
            yield
        self.passes += 1

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Trust, ()  # a copy has seen nothing, and holds no model

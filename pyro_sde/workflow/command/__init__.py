"""The ``pyro-sde`` command, a thin layer over the public functions."""

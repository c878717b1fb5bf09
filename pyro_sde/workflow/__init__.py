"""Fitting, prediction, ArviZ, plots and the command."""

"""Fitting a trained network's readout to people's trials. See docs/discrimination.md."""

from .run import fit_run

__all__ = ["fit_run"]

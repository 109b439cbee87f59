"""Runs a model on samples, and gathers what the passes ask for."""

from pyqpipe.calibration.statistics import Calibration, calibrate

__all__ = ["Calibration", "calibrate"]

"""Runs a compiled model. A server needs only this folder, NumPy and IREE's runtime."""

from pyqpipe.session.session import Session, WrongDevice

__all__ = ["Session", "WrongDevice"]

"""Chooses an encoding for each weight, and compresses it."""

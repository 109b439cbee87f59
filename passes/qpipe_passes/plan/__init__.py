"""Decides what to compress and how, and records it in the IR as attributes."""

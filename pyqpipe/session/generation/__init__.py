"""Generates text with a compiled language model."""

"""A model compression compiler."""

"""Passes that carry out the plan."""

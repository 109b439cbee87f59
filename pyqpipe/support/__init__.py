"""Plumbing that every step shares."""

"""Passes that remove the transposes around channels-last ops."""

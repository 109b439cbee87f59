"""Passes over the `qpipe` dialect: IR in, IR out."""

"""Rewrites every op outside the core set, which pyqpipe lowers, into ops of that set. A file has one family."""

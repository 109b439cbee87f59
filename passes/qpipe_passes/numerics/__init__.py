"""Plain functions on arrays. Nothing here knows the IR."""

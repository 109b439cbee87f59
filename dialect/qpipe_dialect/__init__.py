"""The `qpipe` dialect: its ops and attributes, their meaning in NumPy, and the weight store."""

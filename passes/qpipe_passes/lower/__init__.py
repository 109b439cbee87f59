"""Lowers `qpipe` ops to what IREE compiles: portable linalg, or generated CPU or CUDA kernels."""

"""Lowerings to linalg. They serve any target, and the CPU kernels are tested against them."""

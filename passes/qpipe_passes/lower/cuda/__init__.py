"""Kernels for NVIDIA GPUs, written as the code of one thread. `emulation` runs that same code on a CPU."""

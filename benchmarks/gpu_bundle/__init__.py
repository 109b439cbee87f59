"""The program inside the bundle that `benchmarks/gpu.py` writes. Only `networks` and `pytorch` need PyTorch."""

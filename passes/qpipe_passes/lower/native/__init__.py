"""The last passes for a CPU with tuned kernels. They leave IREE a list of launches, and no code to generate."""

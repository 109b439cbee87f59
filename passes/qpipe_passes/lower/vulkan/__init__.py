"""Kernels for Vulkan. They use no subgroups, and no more of a device than Vulkan 1.3 guarantees."""

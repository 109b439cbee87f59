"""What the kernels for CUDA and for Vulkan share: memory, loaders, packed weights, and the choice among them."""

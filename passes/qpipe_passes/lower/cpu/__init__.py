"""CPU kernels, generated as MLIR vector code."""

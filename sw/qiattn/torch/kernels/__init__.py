"""The operator in floating point: fused kernels, and the torch operators that hold them."""

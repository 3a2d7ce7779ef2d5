"""Kernels for the CPU, compiled by Numba."""

from qiattn.torch.kernels.cpu.rows import backward as softmax_backward
from qiattn.torch.kernels.cpu.rows import forward as softmax

__all__ = ["softmax", "softmax_backward"]

"""Kernels for the CPU, compiled by Numba."""

from qiattn.torch.kernels.cpu.decode import decode, search
from qiattn.torch.kernels.cpu.prefill import prefill
from qiattn.torch.kernels.cpu.rows import backward as softmax_backward
from qiattn.torch.kernels.cpu.rows import forward as softmax

__all__ = ["decode", "prefill", "search", "softmax", "softmax_backward"]

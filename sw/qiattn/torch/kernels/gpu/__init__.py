"""Kernels for NVIDIA GPUs, compiled by Triton. Only a CUDA tensor causes this to be imported."""

from qiattn.torch.kernels.gpu.decode import decode, search
from qiattn.torch.kernels.gpu.prefill import prefill
from qiattn.torch.kernels.gpu.rows import backward as softmax_backward
from qiattn.torch.kernels.gpu.rows import forward as softmax

__all__ = ["decode", "prefill", "search", "softmax", "softmax_backward"]

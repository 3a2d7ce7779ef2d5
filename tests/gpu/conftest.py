"""These tests run on a GPU if there is one, and else on the CPU in Triton's interpreter."""

import pytest
import torch

HAS_GPU = torch.cuda.is_available()


@pytest.fixture(params=["numba", "triton"])
def either_device(request):
    """For the tests that hold the CPU's kernels and the GPU's to the same results."""
    return torch.device("cpu") if request.param == "numba" else request.getfixturevalue("device")


@pytest.fixture
def device(monkeypatch):
    """A device whose tensors go to the Triton kernels."""
    if HAS_GPU:
        return torch.device("cuda")
    import numpy as np
    import triton.language as tl
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    from qiattn.torch.kernels import devices, gpu

    def widened(handle):
        """The interpreter holds bfloat16 as integers, and its product multiplies those."""
        if handle.dtype.scalar != tl.bfloat16:
            return handle
        return TensorHandle((handle.data.astype(np.uint32) << 16).view(np.float32), tl.float32)

    def typed(handle):
        """It also gives a comparison its operands' type, which spoils one that is broadcast."""
        return TensorHandle(handle.data, tl.int1) if handle.data.dtype == bool else handle

    dot, binary = InterpreterBuilder.create_dot, InterpreterBuilder.binary_op
    monkeypatch.setattr(InterpreterBuilder, "binary_op", lambda *given: typed(binary(*given)))
    monkeypatch.setattr(
        InterpreterBuilder,
        "create_dot",
        lambda self, a, b, *others: dot(self, widened(a), widened(b), *others),
    )
    monkeypatch.setattr(devices, "kernels_for", lambda tensor: gpu)
    return torch.device("cpu")

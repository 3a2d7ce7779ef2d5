"""A second device for a machine that has only a CPU, to catch tensors left on the wrong one.

Its tensors say that they are on ``meta``, and keep their values in a CPU tensor. As with CUDA, they
cannot be combined with CPU tensors, or read by numpy.
"""

from contextlib import contextmanager
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from qiattn.torch.kernels import heads

DEVICE = torch.device("meta")
aten = torch.ops.aten
# CUDA lets these take CPU tensors: a copy's other side, and indices.
_MAY_MIX = (aten.copy_.default, aten.index.Tensor)


class Remote(torch.Tensor):
    """A tensor on that device."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, held):
        layout = {"strides": held.stride(), "storage_offset": held.storage_offset()}
        made = cls._make_wrapper_subclass(
            cls, held.shape, dtype=held.dtype, device=DEVICE, **layout
        )
        made.held = held
        return made

    @classmethod
    def __torch_dispatch__(cls, operator, _types, args=(), kwargs=None):
        return _run(operator, args, kwargs or {})

    def as_subclass(self, kind):
        """Without the values. qiattn's one subclass describes a mask, and is never read."""
        with _disable_current_modes():
            return self.held.to(DEVICE).as_subclass(kind)

    def numpy(self, *, force=False):
        if not force:
            raise TypeError("numpy cannot read a tensor on another device")
        return self.held.numpy(force=True)

    def tolist(self):
        return self.held.tolist()


def _run(operator, args, kwargs):
    tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
    reads_remote = any(isinstance(each, Remote) for each in tensors)
    reads_host = any(each.is_cpu and each.ndim for each in tensors)
    if reads_remote and reads_host and operator not in _MAY_MIX:
        raise RuntimeError(f"{operator} was given tensors on two devices")
    stays_remote = reads_remote
    if kwargs.get("device") is not None:
        stays_remote, kwargs = kwargs["device"] == DEVICE, kwargs | {"device": torch.device("cpu")}
    held_args, held_kwargs = tree_map_only(Remote, lambda each: each.held, (args, kwargs))
    result = operator(*held_args, **held_kwargs)
    if operator._schema.is_mutable and args and result is held_args[0]:
        return args[0]
    return tree_map_only(torch.Tensor, Remote, result) if stays_remote else result


class _Operators(TorchDispatchMode):
    def __torch_dispatch__(self, operator, _types, args=(), kwargs=None):
        return _run(operator, args, kwargs or {})


@contextmanager
def other_device():
    """The device exists for the length of a ``with`` block."""
    make_tensor = torch.tensor

    def tensor(values, *, device="cpu", **options):
        """torch would drop the values on the way to ``meta``, before any operator saw them."""
        return make_tensor(values, **options).to(device)

    # These keep tensors by their device, and one from the real meta device has no values.
    heads._remembered.cache_clear()
    try:
        with patch.object(torch, "tensor", tensor), _Operators():
            yield DEVICE
    finally:
        heads._remembered.cache_clear()

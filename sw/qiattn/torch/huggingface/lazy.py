"""Tensors that are made only if a model does something with them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from qiattn.torch.attention.pages import Pages
from qiattn.torch.attention.uploaded import UploadedPages


class LazyTensor(Tensor):
    """Has a shape, a type and a device, and makes its content when that is first needed.

    The content is then kept in ``whole``. Attention uses that from then on, since the model may
    have changed it.
    """

    make: Callable[[], Tensor]
    whole: Tensor | None = None

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is Tensor.contiguous:  # generate asks this of a static cache's mask
            return args[0]
        if func not in _NEEDING_NO_CONTENT:
            args, kwargs = tree_map_only(LazyTensor, LazyTensor.made_whole, (args, kwargs))
        with torch._C.DisableTorchFunctionSubclass():
            if func in _NEEDING_NO_CONTENT:
                args = args[0].outline(), *args[1:]
            return func(*args, **kwargs or {})

    def __repr__(self) -> str:  # type: ignore[override]
        return f"{type(self).__name__}(shape={tuple(self.shape)})"

    def outline(self) -> Tensor:
        """Any tensor with the content's shape, type and device."""
        return self

    def made_whole(self) -> Tensor:
        """The content."""
        if self.whole is None:
            self.whole = self.make()
        return self.whole


class PagedStates(LazyTensor):
    """The keys or the values that a decode step sees, which the search reads where they lie.

    Underneath it is the step's own key or value, because a view of that is the quickest to make.
    """

    #: The layer of transformers' cache that holds the pages.
    layer: Any
    pages: Pages | UploadedPages
    first: int
    stop: int
    of_values: bool

    def outline(self) -> Tensor:
        return self.expand(-1, -1, self.stop - self.first, -1)

    def make(self) -> Tensor:
        return self.pages.gathered(self.first, self.stop, self.of_values)


# torch.compile asks for most of these, if the tensor is an input of its function.
_NEEDING_NO_CONTENT = {
    *(Tensor.size, Tensor.dim, Tensor.stride, Tensor.storage_offset, Tensor.untyped_storage),
    *(Tensor._is_view, Tensor.is_conj, Tensor.is_neg),
    *(
        getattr(Tensor, name).__get__
        for name in (
            *("shape", "ndim", "dtype", "device", "layout", "requires_grad", "grad", "_base"),
            *("is_leaf", "is_mkldnn", "is_nested", "is_quantized", "is_sparse"),
        )
    ),
}

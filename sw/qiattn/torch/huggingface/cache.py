"""Puts pages behind transformers' default cache, so that decoding can search it.

The cache object stays the one that transformers or the user made. Only its layers change class,
and each changes back if its tensors are asked for.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from qiattn.torch.attention.gradients import NOT_THROUGH_SEARCH, without_gradient
from qiattn.torch.attention.pages import Pages
from qiattn.torch.huggingface.lazy import PagedStates


def adopt(cache: Any) -> None:
    """Page the layers of a default cache. Any other cache or layer is left as it is."""
    cache = getattr(cache, "self_attention_cache", cache)  # of an encoder-decoder
    if type(cache) is not DynamicCache or cache.offloading:
        return
    for layer in cache.layers:
        if type(layer) in _PAGED_CLASSES and not getattr(layer, "record_past", False):
            _page(layer)
    if cache.layer_class_to_replicate is DynamicLayer:  # it was made without a configuration
        cache.layer_class_to_replicate = _new_layer


def _new_layer() -> DynamicLayer:
    _page(layer := DynamicLayer())
    return layer


def _page(layer: Any) -> None:
    keys, values, length = vars(layer).pop("keys"), vars(layer).pop("values"), 0
    layer.pages, layer.needed_gradient = Pages(getattr(layer, "sliding_window", None)), False
    if keys is not None and keys.numel():
        length = getattr(layer, "cumulative_length", keys.shape[2])
        layer.pages.append(keys, values, length - keys.shape[2])
        layer.needed_gradient = keys.requires_grad or values.requires_grad
    layer.__class__ = _PAGED_CLASSES[type(layer)]


def _after_unpaging(name: str) -> Any:
    """An attribute of a plain layer. The caller may change it, so no copy of the pages will do."""

    def write(layer: "PagedLayer", value: Any) -> None:
        setattr(layer.unpaged(), name, value)

    return property(lambda layer: getattr(layer.unpaged(), name), write)


class PagedLayer(DynamicLayer):
    """A layer that grows without copying itself.

    Attributes:
        pages: its keys and values.
        needed_gradient: whether any of them did, which the pages cannot give.
    """

    pages: Pages
    needed_gradient: bool
    keys, values = _after_unpaging("keys"), _after_unpaging("values")

    @torch.compiler.disable
    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        """Append, and give all that the new queries see. A decode step's are not copied."""
        pages, new = self.pages, (keys, values)
        start, stop = pages.length, pages.length + keys.shape[2]
        first = pages.first_seen(start)
        if not self.is_initialized:
            self.dtype, self.device, self.is_initialized = keys.dtype, keys.device, True
        if stop - start == 1 and start:
            keys, values = (
                PagedStates.over(pages, each, stop - first, partial(self._rows, first, stop, which))
                for which, each in enumerate(new)
            )
        elif start:
            keys, values = (
                torch.cat([self._rows(first, start, which), each], 2)
                for which, each in enumerate(new)
            )
        pages.append(*new)
        self.needed_gradient |= new[0].requires_grad or new[1].requires_grad
        self.cumulative_length = stop
        return keys, values

    def get_seq_length(self) -> int:
        return self.pages.length

    def crop(self, tokens: int) -> None:
        # What the argument means depends on the release of transformers, so a plain layer is asked.
        plain, marks = DynamicLayer(), torch.empty(1, 1, self.pages.length, 1)
        plain.update(marks, marks)
        plain.crop(tokens)
        self.pages.crop(plain.get_seq_length())

    def reset(self) -> None:
        self.unpaged().reset()

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.pages.select(beam_idx)

    def batch_select_indices(self, indices: Tensor) -> None:
        self.pages.select(torch.as_tensor(indices))

    def batch_repeat_interleave(self, repeats: int) -> None:
        if self.pages.length:
            self.pages.select(torch.arange(self.pages.shape.batch).repeat_interleave(repeats))

    def unpaged(self) -> Any:
        """Become a plain layer again, until the next step of a model that searches."""
        length, held = self.pages.length, {"keys": None, "values": None}
        if length:
            first = self.pages.first_seen(length)
            held = {name: self._rows(first, length, which) for which, name in enumerate(held)}  # type: ignore[misc]
        del self.pages, self.needed_gradient
        self.is_initialized = length > 0
        if not self.is_sliding:
            vars(self).pop("cumulative_length", None)
        self.__class__ = DynamicSlidingWindowLayer if self.is_sliding else DynamicLayer  # type: ignore[assignment]
        vars(self).update(held)
        return self

    def _rows(self, first: int, stop: int, which: int) -> Tensor:
        rows = self.pages.gathered(first, stop, of_values=bool(which))
        return without_gradient(rows, NOT_THROUGH_SEARCH) if self.needed_gradient else rows


class PagedSlidingLayer(PagedLayer, DynamicSlidingWindowLayer):
    """The same, for a sliding window. Going back in one is left to the plain layer."""

    def crop(self, tokens: int) -> None:
        self.unpaged().crop(tokens)

    def activate_past_recording(self, **options: Any) -> None:
        self.unpaged().activate_past_recording(**options)


_PAGED_CLASSES = {DynamicLayer: PagedLayer, DynamicSlidingWindowLayer: PagedSlidingLayer}

"""Puts pages behind transformers' default cache, so that decoding can search it.

The cache object stays the one that transformers or the user made. Only its layers change class,
and each changes back if its tensors are asked for.
"""

import warnings
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from qiattn.torch.attention.pages import Pages
from qiattn.torch.attention.uploaded import UploadedPages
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
        cache.layer_class_to_replicate = _new_layer  # type: ignore[assignment]


def _new_layer() -> DynamicLayer:
    _page(layer := DynamicLayer())
    return layer


def _page(layer: Any) -> None:
    keys, values = vars(layer).pop("keys"), vars(layer).pop("values")
    layer.pages = Pages(getattr(layer, "sliding_window", None))
    if keys is not None and keys.numel():
        length = getattr(layer, "cumulative_length", keys.shape[2])
        layer.pages.append(keys, values, length - keys.shape[2])
    layer.__class__ = _PAGED_CLASSES[type(layer)]


def _after_unpaging(name: str) -> Any:
    """An attribute of a plain layer. The caller may change it, so no copy of the pages will do."""

    def write(layer: "PagedLayer", value: Any) -> None:
        setattr(layer.unpaged(), name, value)

    return property(lambda layer: getattr(layer.unpaged(), name), write)


class PagedLayer(DynamicLayer):
    """A layer that grows without copying itself."""

    pages: Pages | UploadedPages
    keys, values = _after_unpaging("keys"), _after_unpaging("values")

    def update(
        self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        """Append, and give all that the new queries see. A decode step's are not copied."""
        keys, values = key_states, value_states
        if torch.compiler.is_compiling():  # a graph cannot hold the pages' addresses
            return _unpaged_outside_graph(self).update(keys, values)  # type: ignore[no-any-return]
        pages, tokens = self.pages, keys.shape[2]
        start, seen = pages.length, [keys, values]
        first, self.cumulative_length = pages.first_seen(start), start + tokens
        if not start:
            self.dtype, self.device, self.is_initialized = keys.dtype, keys.device, True
        elif tokens == 1:
            for of_values in (False, True):
                seen[of_values] = states = seen[of_values].as_subclass(PagedStates)
                states.pages, states.first, states.stop = pages, first, start + 1
                states.layer, states.of_values = self, of_values
        else:
            earlier = pages.tensors(first, start)
            seen = [torch.cat([next(earlier), new], 2) for new in seen]
        pages.append(keys, values)
        return seen[0], seen[1]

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
        length, keys, values = self.pages.length, None, None
        if length:
            keys, values = self.pages.tensors(self.pages.first_seen(length), length)
        del self.pages
        self.is_initialized = length > 0
        if not self.is_sliding:
            vars(self).pop("cumulative_length", None)
        self.__class__ = DynamicSlidingWindowLayer if self.is_sliding else DynamicLayer  # type: ignore[assignment]
        vars(self).update(keys=keys, values=values)
        return self


class PagedSlidingLayer(PagedLayer, DynamicSlidingWindowLayer):
    """The same, for a sliding window. Going back in one is left to the plain layer."""

    def crop(self, tokens: int) -> None:
        self.unpaged().crop(tokens)

    def activate_past_recording(self, **options: Any) -> None:
        self.unpaged().activate_past_recording(**options)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def warn_while_compiling() -> bool:
    """The decorator has this run as a graph is recorded. A plain warning would break the graph."""
    message = "a compiled model reads its whole cache, exactly: the search cannot serve it"
    warnings.warn(message, stacklevel=1)
    return True


_unpaged_outside_graph = torch.compiler.disable(PagedLayer.unpaged)
_PAGED_CLASSES: dict[Any, Any] = {
    DynamicLayer: PagedLayer,
    DynamicSlidingWindowLayer: PagedSlidingLayer,
}

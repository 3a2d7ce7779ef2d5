"""One layer's cache, kept behind a backend that runs its decode steps.

1. New tokens wait on the host until the next decode step, whose mask says which of them are live.
   That step uploads them, and the host lets go of them.
2. Cropping and reordering only change the host's records. The next step carries them out, so they
   cannot fail after some layers and before others.
3. If the backend refuses a step, the layer is read back, and stays on the host.
4. If the backend fails, earlier layers have the new tokens and later ones do not. So this layer
   refuses all further use.
"""

import copy
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakSet

import numpy as np
import torch
from torch import Tensor

from qiattn.backends import Backend
from qiattn.backends.cache import attend_all
from qiattn.errors import DeviceError, InputError, first_line
from qiattn.search import Search
from qiattn.torch.attention.call import Call
from qiattn.torch.attention.gradients import NOT_THROUGH_SEARCH, without_gradient
from qiattn.torch.attention.pages import Pages, Shape
from qiattn.torch.attention.seam import attend
from qiattn.torch.attention.searching import Searched, quickest_step
from qiattn.torch.attention.sequence import Sequence
from qiattn.torch.kernels.heads import Heads


class Keeper:
    """A backend that keeps caches, and the layers that are using it."""

    def __init__(self, backend: Backend) -> None:
        try:
            backend.open_cache(heads=1, width=1, capacity=1).close()
        except InputError as error:
            raise InputError(f"the search cannot run on this backend, as {error}") from error
        self.backend = backend
        self.layers: WeakSet[UploadedPages] = WeakSet()

    def give_back(self) -> bool:
        """Read every layer back to the host. If the backend fails, warn and return False."""
        try:
            for pages in list(self.layers):
                if pages.failure is None:
                    pages.read_back()
        except DeviceError as error:
            warnings.warn(f"a cache could not be read back from its backend: {error}", stacklevel=2)
            return False
        return True


class UploadedPages:
    """Stands in for :class:`Pages`, and takes over the tokens of one.

    Attributes:
        keeper: where its tokens go.
        refusal: why the backend cannot serve it, once that is known.
        failure: what went wrong, if a step was left half done.
    """

    # The backend takes any type from any device, and :meth:`step` has a way out if it refuses.
    has_kernels = True

    def __init__(self, pages: Pages, keeper: Keeper) -> None:
        self.keeper = keeper
        self.refusal = None if pages.window is None else "a backend's cache has no sliding window"
        self.failure: str | None = None
        # The sequences have the first tokens, if any were uploaded, and the host has the rest.
        self._sequences: list[Sequence] = []
        self._host = pages
        keeper.layers.add(self)

    @property
    def length(self) -> int:
        """The tokens in each sequence, hidden ones included."""
        return self._uploaded + self._host.length

    @property
    def shape(self) -> Shape:
        """That of the tokens, once there are any."""
        return self._host.shape

    def first_seen(self, position: int) -> int:
        """The first token that the query at this position sees."""
        return self._host.first_seen(position)

    def append(self, keys: Tensor, values: Tensor) -> None:
        """Add ``[batch, heads, tokens, width]`` keys and values."""
        self._check_in_step()
        if self._sequences:
            self.shape.check(Shape.of(keys, values))
        self._host.append(keys, values)

    def tensors(self, first: int, stop: int) -> Iterator[Tensor]:
        """A copy of these tokens' keys, and one of their values. The backend keeps its own."""
        with self.part_of_a_step():
            if not self._sequences:
                return self._host.tensors(first, stop)
            both = (each[:, :, first:stop] for each in self._read())
        if self._host.needed_gradient:
            return (without_gradient(each, NOT_THROUGH_SEARCH) for each in both)
        return both

    def gathered(self, first: int, stop: int, of_values: bool) -> Tensor:
        """A copy of the keys, or the values, of these tokens."""
        if not self._sequences:
            return self._host.gathered(first, stop, of_values)
        return list(self.tensors(first, stop))[of_values]

    def crop(self, length: int) -> None:
        """Keep only the first tokens."""
        self._host.crop(max(length - self._uploaded, 0))
        self._sequences = [each.cropped(length) for each in self._sequences if length]

    def select(self, sequences: Tensor) -> None:
        """Keep these sequences of the batch, in this order. One may be taken twice."""
        self._host.select(sequences)
        if self._sequences:
            order = np.arange(len(self._sequences))[sequences.numpy(force=True)]
            self._sequences = [self._sequences[number] for number in order]
            self._host.shape = self.shape._replace(batch=len(order))

    def read_back(self) -> Pages:
        """Bring every token to the host, and free the backend's memory."""
        self._host, self._sequences = self._on_host(), []
        return self._host

    def step(self, call: Call, heads: Heads, search: Search) -> Searched:
        """A decode step for the newest token, on the host if the backend refuses it."""
        with self.part_of_a_step():
            if self.refusal is None:
                try:
                    self._upload(call.mask.padding)
                    return self._attend(call, heads, search)
                except InputError as error:
                    self.refusal = str(error)
            pages = self.read_back()
        if pages.has_kernels:
            return quickest_step(call, pages, heads, search, pages.length)
        key, value = pages.tensors(pages.first_seen(pages.length - 1), pages.length)
        output = attend(call._replace(key=key, value=value), heads).output
        return Searched(output, torch.full((1, *key.shape[:2]), key.shape[2]))

    @contextmanager
    def part_of_a_step(self) -> Iterator[None]:
        """An error in this block leaves the layers out of step, so it is remembered."""
        self._check_in_step()
        try:
            yield
        except BaseException as error:
            self.failure = first_line(error)
            raise

    def __deepcopy__(self, memo: dict[int, Any]) -> "UploadedPages | Pages":
        """The same bits behind the same backend, or on the host if the backend has no room."""
        self._check_in_step()
        try:
            sequences = [each.copied() for each in self._sequences]
        except InputError:
            return self._on_host()
        other = UploadedPages(copy.deepcopy(self._host, memo), self.keeper)
        other._sequences, other.refusal = sequences, self.refusal
        return other

    def __reduce__(self) -> tuple[Any, ...]:
        """It is loaded as plain pages, because another process does not have this backend."""
        return Pages, (), vars(self._on_host())

    @property
    def _uploaded(self) -> int:
        return len(self._sequences[0].live) if self._sequences else 0

    def _upload(self, padding: Tensor | None) -> None:
        """An ``InputError`` says why the backend cannot take the tokens. None is lost by it."""
        host, start = self._host, self._uploaded
        batch, heads, width, value_width, *_ = host.shape
        shown = True if padding is None else padding.numpy(force=True)
        live = np.broadcast_to(shown, (batch, self.length))
        if width != value_width:
            raise InputError("a backend's cache needs keys and values of one width")
        # Uploading them again would round the keys again, and some masks change at every step.
        if start and not np.array_equal([each.live for each in self._sequences], live[:, :start]):
            raise InputError("the mask has changed for tokens that the backend already had")

        counts = live.sum(1).tolist()
        sequences = self._sequences or [
            Sequence.empty(self.keeper.backend, heads, width, count) for count in counts
        ]
        for number, count in enumerate(counts):
            cache = sequences[number].cache
            # Beams that come from the same one have shared its cache until now.
            if count > cache.capacity or any(each.cache is cache for each in sequences[:number]):
                sequences[number] = sequences[number].copied(count)
        if host.length:  # it has none if this layer shares the cache of an earlier one
            new = torch.stack([*host.tensors(0, host.length)], 1)
            self._sequences = [
                each.extended(_as_array(own), now[start:])
                for each, own, now in zip(sequences, new, live, strict=True)
            ]
            self._host = self._host_after(host)

    def _attend(self, call: Call, heads: Heads, search: Search) -> Searched:
        queries = _as_array(call.query[:, :, 0])
        outputs = np.zeros_like(queries)  # which is what a query gets if it sees nothing
        fetched = np.zeros((1, len(queries), self.shape.heads), np.int64)
        if live := [number for number, each in enumerate(self._sequences) if each.cache.length]:
            caches = [self._sequences[number].cache for number in live]
            outputs[live] = attend_all(
                caches, queries[live], heads.config, search, scale=call.scale
            )
            fetched[0, live] = [cache.fetched for cache in caches]
        return Searched(self._as_tensor(outputs[:, :, None]), torch.from_numpy(fetched))

    def _read(self) -> list[Tensor]:
        """All keys, and all values. The sequences must not be empty."""
        batch, heads, width, *_ = self.shape
        both = np.empty((2, batch, heads, self._uploaded, width), np.float32)
        for number, each in enumerate(self._sequences):
            each.read_into(both[:, number])
        with torch.no_grad():
            later = self._host.tensors(0, self._host.length)
            return [torch.cat([self._as_tensor(each), next(later)], 2) for each in both]

    def _on_host(self) -> Pages:
        self._check_in_step()
        if not self._sequences:
            return self._host
        pages, (keys, values) = self._host_after(self._host), self._read()
        pages.append(keys, values)
        return pages

    @staticmethod
    def _host_after(host: Pages) -> Pages:
        """Empty pages that remember what kind of tokens these had."""
        pages = Pages()
        pages.shape, pages.needed_gradient = host.shape, host.needed_gradient
        return pages

    def _as_tensor(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self.shape.device, self.shape.dtype)

    def _check_in_step(self) -> None:
        if self.failure is not None:
            raise DeviceError(
                f"an earlier step failed part of the way through this cache's layers "
                f"({self.failure}): start again with a new cache"
            )


def _as_array(tensor: Tensor) -> np.ndarray:
    return tensor.detach().cpu().float().numpy()

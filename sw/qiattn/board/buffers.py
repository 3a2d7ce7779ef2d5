"""The contiguous memory that tiles cross in. It is allocated once, and never grows."""

from types import SimpleNamespace

import numpy as np
import pynq

from qiattn.errors import DeviceError

# PYNQ flushes and invalidates a whole buffer, however little is used, so small tiles get small
# buffers. In 16-bit words.
_SIZES = (1 << 13, 1 << 15, 1 << 17, 1 << 19)
LARGEST_WORDS = _SIZES[-1]


class Buffers:
    """Room for one request and its reply."""

    def __init__(self, words: int) -> None:
        self.words = words
        # Uncached memory would make every pass over a reply slow.
        self._request, self._reply = (
            pynq.allocate(words, np.uint16, cacheable=True) for _ in range(2)
        )
        self.request_address = int(self._request.physical_address)
        self.reply_address = int(self._reply.physical_address)
        self._request_words, self._reply_words = _plain(self._request), _plain(self._reply)
        # A dirty cache line could later be written back over a reply.
        self._reply.flush()
        self._reply_words.flags.writeable = False

    def put(self, request: np.ndarray) -> None:
        """Copy a request to where the DMA will see it."""
        self._request_words[: len(request)] = request
        self._request.flush()

    def take(self, words: int) -> np.ndarray:
        """What the DMA wrote, read-only and not copied."""
        self._reply.invalidate()
        return self._reply_words[:words]


def _plain(buffer: np.ndarray) -> np.ndarray:
    """A view that slices faster than PYNQ's own, and that keeps the buffer from being unmapped."""
    return np.asarray(SimpleNamespace(__array_interface__=buffer.__array_interface__, owner=buffer))


class Pool:
    """Two sets of buffers, so that one can be filled and read while the DMA has the other."""

    def __init__(self) -> None:
        try:
            self._sets = [[Buffers(words) for words in _SIZES] for _ in range(2)]
        except (RuntimeError, MemoryError) as error:
            raise DeviceError(
                f"cannot get {8 * sum(_SIZES) / 1e6:.1f} MB of contiguous memory ({error}): "
                "stop other notebooks that hold some"
            ) from error

    def fitting(self, turn: int, words: int) -> Buffers:
        """The smallest buffers that hold ``words``, from the set whose turn it is."""
        return next(buffers for buffers in self._sets[turn % 2] if buffers.words >= words)

    def release(self) -> None:
        """Let PYNQ free each buffer, as soon as no reply refers to it."""
        self._sets.clear()

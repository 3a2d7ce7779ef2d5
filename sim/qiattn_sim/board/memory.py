"""The board's contiguous memory, behind a cache that is never coherent."""

import weakref

import numpy as np
from pynq.buffer import PynqBuffer

_BASE, _PAGE = 0x0100_0000, 4096
_MOST_BYTES = 288 << 20
_UNWRITTEN = 0xA5


class Block:
    """One allocation: the processor's view and the fabric's, which only a sync makes equal."""

    def __init__(self, stored: np.ndarray, *, cacheable: bool) -> None:
        self.stored = stored
        self.cached = np.zeros_like(stored) if cacheable else stored
        # Linux clears a new buffer through the cache, so memory may still hold something else.
        stored[:] = _UNWRITTEN if cacheable else 0


class Memory:
    """``capacity`` bytes, from which a block is taken for as long as a buffer refers to it.

    Attributes:
        stored: all of memory from address 0, as the DMAs and the engine see it.
    """

    def __init__(self, capacity: int = 128 << 20) -> None:
        self.capacity = capacity
        self.allocations = 0
        self.stored = np.zeros(_BASE + _MOST_BYTES, np.uint8)
        self._blocks: weakref.WeakValueDictionary[int, Block] = weakref.WeakValueDictionary()

    @property
    def used(self) -> int:
        """The bytes that are allocated now."""
        return sum(self.sizes)

    @property
    def sizes(self) -> list[int]:
        """Those of the blocks."""
        return [len(block.stored) for block in self._blocks.values()]

    def allocate(
        self, shape: int | tuple[int, ...], dtype: np.dtype, device: object, *, cacheable: bool
    ) -> np.ndarray:
        """A real ``PynqBuffer``, at the first place where it fits."""
        size, address = int(np.prod(shape)) * dtype.itemsize, _BASE
        for start, block in sorted(self._blocks.items()):
            if address + size <= start:
                break
            address = start + -(-len(block.stored) // _PAGE) * _PAGE
        if address + size > _BASE + min(self.capacity, _MOST_BYTES):
            raise RuntimeError("BO allocation failed")
        self.allocations += 1
        block = self._blocks[address] = Block(self.stored[address:][:size], cacheable=cacheable)
        buffer: np.ndarray = PynqBuffer(
            shape, dtype, buffer=block.cached.data, bo=block, device=device, device_address=address
        )
        return buffer

    def at(self, address: int, size: int) -> np.ndarray | None:
        """The words that a DMA finds there, or None unless one block holds them all."""
        for start, block in self._blocks.items():
            if start <= address and address + size <= start + len(block.stored):
                return self.stored[address:][: size - size % 2].view(np.uint16)
        return None

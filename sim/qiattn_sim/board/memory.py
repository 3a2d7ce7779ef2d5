"""The board's contiguous memory, behind a cache that is never coherent."""

import weakref

import numpy as np
from pynq.buffer import PynqBuffer

_BASE, _PAGE = 0x1000_0000, 4096
_UNWRITTEN = 0xA5


class Block:
    """One allocation: the processor's view and the DMA's, which only a sync makes equal."""

    def __init__(self, size: int) -> None:
        self.cached = np.zeros(size, np.uint8)
        self.stored = np.full(size, _UNWRITTEN, np.uint8)


class Memory:
    """``capacity`` bytes, from which a block is taken for as long as a buffer refers to it."""

    def __init__(self, capacity: int = 128 << 20) -> None:
        self.capacity = capacity
        self.allocations = 0
        self._blocks: weakref.WeakValueDictionary[int, Block] = weakref.WeakValueDictionary()
        self._next_address = _BASE

    @property
    def used(self) -> int:
        """The bytes that are allocated now."""
        return sum(len(block.stored) for block in self._blocks.values())

    def allocate(self, shape: int | tuple[int, ...], dtype: np.dtype, device: object) -> np.ndarray:
        """A real ``PynqBuffer``."""
        size = int(np.prod(shape)) * dtype.itemsize
        if self.used + size > self.capacity:
            raise RuntimeError("BO allocation failed")
        address = self._next_address
        self._next_address += (size // _PAGE + 1) * _PAGE
        self.allocations += 1
        block = self._blocks[address] = Block(size)
        buffer: np.ndarray = PynqBuffer(
            shape, dtype, buffer=block.cached.data, bo=block, device=device, device_address=address
        )
        return buffer

    def at(self, address: int, size: int) -> np.ndarray | None:
        """The words that the DMA finds there, or None unless one block holds them all."""
        for start, block in self._blocks.items():
            if start <= address and address + size <= start + len(block.stored):
                return block.stored[address - start :][: size - size % 2].view(np.uint16)
        return None

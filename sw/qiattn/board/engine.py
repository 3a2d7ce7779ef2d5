"""The engine in the fabric, with its caches in the board's contiguous memory."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pynq

from qiattn.backends.engine import Engine, Request, no_room
from qiattn.board.courier import Courier
from qiattn.board.overlay import Fabric
from qiattn.engine import latency, tiles
from qiattn.engine.layout import BLOCK
from qiattn.engine.registers import WINDOW_START, WINDOW_STOP
from qiattn.kinds import Job

_REMEDY = "add cma=288M to the bootargs in /boot/uEnv.txt, and restart the board"
# An empty window that a reset would not leave, as that makes both of its ends 0.
_NO_PIECE = range(BLOCK, BLOCK)


class PynqEngine(Engine[Any]):
    """Each piece is a PYNQ buffer. The engine's window is only the piece in use."""

    def __init__(self, fabric: Fabric, courier: Courier) -> None:
        super().__init__()
        self._fabric, self._courier, self._registers = fabric, courier, fabric.engine.registers
        self._window = range(0)
        self._set_window(_NO_PIECE)

    def answer(self, requests: Sequence[Request]) -> list[np.ndarray]:
        self._notice_a_reset()
        return super().answer(requests)

    def _obtain(self, sizes: Sequence[int]) -> list[Any]:
        self._notice_a_reset()
        try:
            buffers = [pynq.allocate(size, np.int8, cacheable=True) for size in sizes]
        except (RuntimeError, MemoryError):
            buffers = None
        if buffers is None:
            raise no_room(sum(sizes), _contiguous_bytes_free(), _REMEDY)
        for buffer in buffers:
            # The processor never touches it again, so no dirty line can land on the engine's data.
            buffer[:] = 0
            buffer.flush()
        return buffers

    def _release(self, pieces: list[Any]) -> None:
        """PYNQ frees each buffer as it is dropped, so the engine must be done with it by then."""
        if self._fabric.engine in self._courier.unsettled:
            self._courier.settle()

    def _answer(self, requests: list[tuple[Any, np.ndarray]]) -> list[np.ndarray]:
        starts = [int(buffer.physical_address) for buffer, _ in requests]
        spans = [range(at, at + len(own)) for at, (own, _) in zip(starts, requests, strict=True)]
        placed = [
            tiles.placed(words, span.start, len(span))
            for span, (_, words) in zip(spans, requests, strict=True)
        ]
        jobs = (Job(each, tiles.reply_words(each), latency.tile_cycles(each)) for each in placed)
        replies = self._courier.exchange(
            self._fabric.engine, jobs, lambda turn: self._set_window(spans[turn])
        )
        return [reply.copy() for reply in replies]

    def _set_window(self, window: range) -> None:
        if (window.start, window.stop) != (self._window.start, self._window.stop):
            self._registers.write(WINDOW_START.offset, window.start)
            self._registers.write(WINDOW_STOP.offset, window.stop)
            self._window = window

    def _notice_a_reset(self) -> None:
        """Whoever reloaded the fabric may also have written to memory, so no cache is trusted."""
        if not self._registers.read(WINDOW_STOP.offset):
            self._courier.unsettled |= {self._fabric.core, self._fabric.engine}
            self.lose_all("the overlay was reloaded or reset")
            self._window = range(0)
            self._set_window(_NO_PIECE)


def _contiguous_bytes_free() -> int:
    # The simulated board has a report of its own.
    report = (
        getattr(pynq.Device.active_device, "meminfo", None) or Path("/proc/meminfo").read_text()
    )
    found = re.search(r"CmaFree:\s*(\d+) kB", report)
    return 1024 * int(found[1]) if found else 0

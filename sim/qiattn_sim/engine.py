"""The Verilated engine, over a model of the board's DDR."""

import ctypes
from typing import NamedTuple

import numpy as np

from qiattn.backends.engine import ArenaEngine
from qiattn.engine import latency, registers, tiles
from qiattn.kinds import Job
from qiattn.registers import read_counters
from qiattn_sim import build
from qiattn_sim.core import Simulated

#: Twice a PYNQ-Z2's, so that a batch can be tried. Only the part that is written takes memory.
MEMORY_BYTES = 1 << 30


class Timing(NamedTuple):
    """How fast the memory is. :mod:`qiattn.engine.latency` explains the three figures."""

    latency: int
    most_open: int
    bytes_per_cycle: float


#: The timing under which the bounds on cycles hold.
STATED_TIMING = Timing(latency.MEMORY_LATENCY, latency.MOST_OPEN, latency.BYTES_PER_CYCLE)


class _Memory(ctypes.Structure):
    _fields_ = (
        ("bytes", ctypes.c_void_p),
        *((name, ctypes.c_uint64) for name in ("size", "latency", "most_open", "millibytes")),
    )


class SimulatedEngine(Simulated):
    """One engine. It starts with the stated timing.

    Args:
        memory: signed bytes, from address 0.
        whole_window: open its window on all of that. Otherwise it is as after a reset.
    """

    def __init__(self, memory: np.ndarray, *, whole_window: bool = True) -> None:
        super().__init__(build.library(build.ENGINE), "engine", tiles.LANES)
        self._glue.sim_memory.restype = ctypes.POINTER(_Memory)
        self.memory = memory
        self.ddr = self._glue.sim_memory(ctypes.c_void_p(self._handle)).contents
        self.ddr.bytes, self.ddr.size = memory.ctypes.data, len(memory)
        self.set_timing(STATED_TIMING)
        self.write(registers.WINDOW_STOP.offset, len(memory) * whole_window)

    def set_timing(self, timing: Timing) -> None:
        """Make the memory slower or faster. :meth:`answer` waits only as long as the bound."""
        self.ddr.latency, self.ddr.most_open = timing.latency, timing.most_open
        self.ddr.millibytes = round(1000 * timing.bytes_per_cycle)

    def progress(self) -> int:
        return super().progress() + read_counters(self.read, registers.COUNTERS)["bytes_read"]

    def answer(self, request: np.ndarray) -> np.ndarray:
        """The reply to a valid request."""
        return self.exchange(Job(request, tiles.reply_words(request), latency.tile_cycles(request)))


class RtlEngine(ArenaEngine):
    """The ``rtl`` backend's engine. It is compiled when the first cache is opened."""

    remedy = "use the model backend, which has no limit"

    def __init__(self) -> None:
        super().__init__()
        self.simulated: SimulatedEngine | None = None

    def counters(self) -> dict[str, int]:
        """The engine's own."""
        if self.simulated is None:
            return dict.fromkeys(registers.COUNTERS, 0)
        return read_counters(self.simulated.read, registers.COUNTERS)

    def _arena(self) -> tuple[int, np.ndarray]:
        self.simulated = self.simulated or SimulatedEngine(np.zeros(MEMORY_BYTES, np.int8))
        return 0, self.simulated.memory

    def _exchange(self, requests: list[np.ndarray]) -> list[np.ndarray]:
        assert self.simulated is not None
        return [self.simulated.answer(request) for request in requests]

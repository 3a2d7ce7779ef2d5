"""The ``rtl`` backend."""

from collections.abc import Iterable, Iterator

import numpy as np

from qiattn import registers
from qiattn.backends.base import Counters
from qiattn.backends.tiled import Job, TiledBackend
from qiattn.engine.registers import shared_counters
from qiattn.geometry import LONGEST_ROW, Geometry
from qiattn_sim.core import SimulatedCore
from qiattn_sim.engine import RtlEngine


class RtlBackend(TiledBackend):
    """The Verilog of the core and of the engine under Verilator, fed and drained at full speed."""

    tile_logits = 1 << 23
    simulated = True
    engine: RtlEngine

    def __init__(self, *, lanes: int = 8, max_row: int = LONGEST_ROW) -> None:
        super().__init__(Geometry(lanes=lanes, max_row=max_row))
        self._core, self.engine = SimulatedCore(self.geometry), RtlEngine()

    def counters(self) -> Counters:
        """The core's own counters, with the engine's added."""
        with self._exclusive():
            core = registers.read_counters(self._core.read)
            return self._with_steps(core, shared_counters(self.engine.counters()))

    def exchange(self, jobs: Iterable[Job]) -> Iterator[np.ndarray]:
        for job in jobs:
            yield self._core.exchange(job)

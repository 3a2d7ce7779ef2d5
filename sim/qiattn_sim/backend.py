"""The ``rtl`` backend."""

from collections.abc import Iterable, Iterator

import numpy as np

from qiattn import registers
from qiattn.backends.base import Counters
from qiattn.backends.tiled import Job, TiledBackend
from qiattn.errors import DeviceError
from qiattn.geometry import LONGEST_ROW, Geometry
from qiattn_sim.core import SimulatedCore

# Python sees Ctrl-C only between calls into the simulator.
_CYCLES_PER_CALL = 1 << 16


class RtlBackend(TiledBackend):
    """The core's Verilog under Verilator, fed and drained as fast as it will go."""

    tile_logits = 1 << 23
    simulated = True

    def __init__(self, *, lanes: int = 8, max_row: int = LONGEST_ROW) -> None:
        super().__init__(Geometry(lanes=lanes, max_row=max_row))
        self._core = SimulatedCore(self.geometry)

    def counters(self) -> Counters:
        """The core's own counters."""
        with self._exclusive():
            return Counters(**registers.read_counters(self._core.read))

    def exchange(self, jobs: Iterable[Job]) -> Iterator[np.ndarray]:
        core = self._core
        for job in jobs:
            deadline = core.cycle + job.cycles
            try:
                core.send(job.request)
                core.receive(job.reply_words)
                while not core.ended and core.cycle < deadline:
                    core.run(min(deadline - core.cycle, _CYCLES_PER_CALL))
            finally:
                ended, reply = core.ended, core.received
                # A refused tile is answered before all of it has gone in.
                if not ended or core.sending:
                    self._recover()
            if not ended:
                raise DeviceError(f"the core did not answer within its {job.cycles} cycles")
            yield reply

    def _recover(self) -> None:
        self._core.send(np.empty(0))
        self._core.receive(0)
        self._core.write(registers.CONTROL.offset, registers.CONTROL.fields.encode(discard=1))
        self._core.run(2)

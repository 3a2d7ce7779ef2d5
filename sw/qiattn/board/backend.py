"""The ``pynq`` backend."""

import os
import socket
import weakref
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, suppress

import numpy as np

from qiattn import registers, tile
from qiattn.backends.base import Counters
from qiattn.backends.tiled import Job, TiledBackend
from qiattn.engine.registers import COUNTERS, shared_counters
from qiattn.errors import DeviceError, MissingToolError
from qiattn.kinds import KINDS

try:
    from qiattn.board.buffers import LARGEST_WORDS
    from qiattn.board.courier import Courier
    from qiattn.board.engine import PynqEngine
    from qiattn.board.overlay import claim, find, load
except ModuleNotFoundError as error:
    raise MissingToolError(
        f"the pynq backend needs {error.name}: it runs on the board, in PYNQ's Python. To reach a "
        "board from here, run qiattn serve on it and use tcp://HOST:PORT"
    ) from error


class PynqBackend(TiledBackend):
    """The core and the engine in the fabric of this PYNQ board. Opening it loads the overlay.

    Args:
        overlay: the .bit, with its .hwh beside it. By default ``QIATTN_OVERLAY``, or else
            qiattn.bit in this folder, in build/, or in PYNQ's overlays/qiattn/.

    Attributes:
        clock_mhz: their clock, as the board's clock registers give it.
    """

    tile_logits = LARGEST_WORDS - tile.HEADER_WORDS

    def __init__(self, *, overlay: str | os.PathLike[str] | None = None) -> None:
        with ExitStack() as on_failure:
            lock = on_failure.enter_context(claim())
            self._fabric = load(find(overlay), transfer_bytes=2 * LARGEST_WORDS)
            self._courier = Courier(self._fabric)
            self.engine = engine = PynqEngine(self._fabric, self._courier)
            on_failure.pop_all()
        super().__init__(self._fabric.geometry)
        self.clock_mhz = self._fabric.clock_mhz
        self.simulated = self._fabric.simulated
        # No tile takes longer than this, whatever its sender claims.
        self._most_cycles = max(
            kind.most_cycles(LARGEST_WORDS, self.geometry) for kind in KINDS.values()
        )
        self._release = weakref.finalize(self, _release, self._courier, engine, lock)

    def counters(self) -> Counters:
        """The core's own counters, with the engine's added."""
        with self._exclusive():
            self._check_open()
            core = registers.read_counters(self._fabric.core.registers.read)
            engine = registers.read_counters(self._fabric.engine.registers.read, COUNTERS)
            return self._with_steps(core, shared_counters(engine))

    def close(self) -> None:
        """Stop the DMAs, and give back their memory, the caches' and the board."""
        with self._exclusive():
            super().close()
            self._release()

    def exchange(self, jobs: Iterable[Job]) -> Iterator[np.ndarray]:
        self._check_open()
        bounded = (job._replace(cycles=min(job.cycles, self._most_cycles)) for job in jobs)
        yield from self._courier.exchange(self._fabric.core, bounded)


def _release(courier: Courier, engine: PynqEngine, lock: socket.socket) -> None:
    with lock, suppress(DeviceError):
        courier.close()
        engine.lose_all("its backend is closed")

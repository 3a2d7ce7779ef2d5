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
from qiattn.board import dma
from qiattn.errors import DeviceError, MissingToolError
from qiattn.kinds import KINDS

try:
    from qiattn.board.buffers import LARGEST_WORDS, Buffers, Pool
    from qiattn.board.overlay import Fabric, claim, find, load
except ModuleNotFoundError as error:
    raise MissingToolError(
        f"the pynq backend needs {error.name}: it runs on the board, in PYNQ's Python. To reach a "
        "board from here, run qiattn serve on it and use tcp://HOST:PORT"
    ) from error

# The latency formula assumes streams that never pause, and the DMA shares the memory.
_TIMEOUT_FACTOR = 4
_TIMEOUT_FLOOR_S = 0.1
_DISCARD = registers.CONTROL.fields.encode(discard=1)


class PynqBackend(TiledBackend):
    """The core in the fabric of this PYNQ board. Opening it loads the overlay.

    Args:
        overlay: the .bit, with its .hwh beside it. By default ``QIATTN_OVERLAY``, or else
            qiattn.bit in this folder, in build/, or in PYNQ's overlays/qiattn/.

    Attributes:
        clock_mhz: the core's clock, as the board's clock registers give it.
    """

    tile_logits = LARGEST_WORDS - tile.HEADER_WORDS

    def __init__(self, *, overlay: str | os.PathLike[str] | None = None) -> None:
        with ExitStack() as on_failure:
            lock = on_failure.enter_context(claim())
            self._fabric = load(find(overlay), transfer_bytes=2 * LARGEST_WORDS)
            self._pool = Pool()
            on_failure.pop_all()
        super().__init__(self._fabric.geometry)
        self.clock_mhz = self._fabric.clock_mhz
        self.simulated = self._fabric.simulated
        # No tile takes longer than this, whatever its sender claims.
        self._most_cycles = max(
            kind.most_cycles(LARGEST_WORDS, self.geometry) for kind in KINDS.values()
        )
        # False from the start of a tile until a sound reply to it. Whatever cuts a tile short (an
        # error, Ctrl-C, a caller that stops asking), the next one then begins with a reset.
        self._clean = True
        self._exchanges = 0
        self._release = weakref.finalize(self, _release, self._fabric, self._pool, lock)

    def counters(self) -> Counters:
        """The core's own counters."""
        with self._exclusive():
            self._check_open()
            return Counters(**registers.read_counters(self._fabric.core.read))

    def close(self) -> None:
        """Stop the DMA, and give back its memory and the board."""
        with self._exclusive():
            super().close()
            self._release()

    def exchange(self, jobs: Iterable[Job]) -> Iterator[np.ndarray]:
        """While a tile runs, the reply before it is handed out and the next request is made."""
        self._check_open()
        self._exchanges += 1
        this_exchange = self._exchanges
        running: tuple[Job, Buffers] | None = None
        for turn, job in enumerate(jobs):
            if refusal := self._refusal(job):
                if running:
                    yield self._finish(*running)
                raise DeviceError(refusal)
            buffers = self._pool.fitting(turn, max(len(job.request), job.reply_words))
            buffers.put(job.request)
            reply = self._finish(*running) if running else None
            self._start(job, buffers)
            running = job, buffers
            if reply is not None:
                yield reply
                self._check_open()
                if this_exchange != self._exchanges:
                    raise DeviceError("a later exchange has taken over the core")
        if running:
            yield self._finish(*running)

    def _refusal(self, job: Job) -> str | None:
        request, lanes = job.request, self.geometry.lanes
        if request.dtype != np.uint16 or request.ndim != 1:
            return "a request must be a flat array of 16-bit words"
        if not 0 < len(request) <= LARGEST_WORDS or len(request) % lanes:
            return (
                f"a request must be whole beats of {2 * lanes} bytes, and at most "
                f"{2 * LARGEST_WORDS} bytes: this one has {request.nbytes}"
            )
        if job.reply_words > LARGEST_WORDS:
            return f"a reply must be at most {2 * LARGEST_WORDS} bytes, not {2 * job.reply_words}"
        return None

    def _start(self, job: Job, buffers: Buffers) -> None:
        if not self._clean:
            _halt(self._fabric)
            self._fabric.dma.run()
        self._clean = False
        # All the room there is, and not what the job expects: a damaged request may get a longer
        # reply, and PG021 leaves a packet that overruns undefined.
        self._fabric.dma.start(dma.RECEIVE, buffers.reply_address, 2 * buffers.words)
        self._fabric.dma.start(dma.SEND, buffers.request_address, job.request.nbytes)

    def _finish(self, job: Job, buffers: Buffers) -> np.ndarray:
        seconds = min(max(job.cycles, 0), self._most_cycles) / (self.clock_mhz * 1e6)
        size = self._fabric.dma.wait(_TIMEOUT_FLOOR_S + _TIMEOUT_FACTOR * seconds)
        reply = buffers.take(size // 2)
        if tile.fault_of(reply, self.geometry.lanes):
            # Not clean: the rest of that request may still be going in, and may pass for a tile.
            return reply
        if size != 2 * job.reply_words:
            raise DeviceError(f"the core's reply has {size} bytes, not {2 * job.reply_words}")
        self._clean = True
        return reply


def _halt(fabric: Fabric) -> None:
    """Leave nothing in the DMA or the core."""
    fabric.dma.reset()
    fabric.core.write(registers.CONTROL.offset, _DISCARD)
    fabric.core.read(registers.STATE.offset)  # a write takes a few cycles to act; this outlasts it
    # Even a halted DMA takes in four beats, so it may hold some that the core sent meanwhile.
    fabric.dma.reset()


def _release(fabric: Fabric, pool: Pool, lock: socket.socket) -> None:
    # The DMA must not write to memory that has been given back.
    with lock, suppress(DeviceError):
        _halt(fabric)
        pool.release()

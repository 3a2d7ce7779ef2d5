"""Carrying tiles to the core or the engine and back, and clearing up after one that failed."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress

import numpy as np

from qiattn import registers, tile
from qiattn.board.buffers import LARGEST_WORDS, Buffers, Pool
from qiattn.board.dma import poll
from qiattn.board.overlay import Fabric, Unit
from qiattn.errors import DeviceError
from qiattn.kinds import Job

# The latency formulas assume streams that never pause, and the DMA shares the memory.
_TIMEOUT_FACTOR = 4
_TIMEOUT_FLOOR_S = 0.1
_DISCARD_TIMEOUT_S = 1.0
_DISCARD = registers.CONTROL.fields.encode(discard=1)
_BUSY = registers.STATE.fields.encode(busy=1)


class Courier:
    """One tile runs at a time, and the core and the engine use the same buffers."""

    def __init__(self, fabric: Fabric) -> None:
        self._fabric, self._pool = fabric, Pool()
        # A unit is here from the start of a tile until a sound reply to it. Whatever cuts a tile
        # short (an error, Ctrl-C, a caller that stops asking), the next then begins with a reset.
        self.unsettled: set[Unit] = set()
        self._exchanges, self._closed = 0, False

    def exchange(
        self, unit: Unit, jobs: Iterable[Job], prepare: Callable[[int], object] = id
    ) -> Iterator[np.ndarray]:
        """While a tile runs, the reply before it is handed out and the next request is made.

        ``prepare`` is given each job's number just before that job starts, when the unit is idle.
        """
        self._exchanges += 1
        this_exchange = self._exchanges
        running: tuple[Job, Buffers] | None = None
        for turn, job in enumerate(jobs):
            if refusal := _refusal(job, unit.lanes):
                if running:
                    yield self._finish(unit, *running)
                raise DeviceError(refusal)
            buffers = self._pool.fitting(turn, max(len(job.request), job.reply_words))
            buffers.put(job.request)
            reply = self._finish(unit, *running) if running else None
            self.settle()
            prepare(turn)
            self.unsettled.add(unit)
            # All the room there is, as a damaged request may get a longer reply than is expected.
            room = 2 * buffers.words
            unit.dma.start(buffers.request_address, job.request.nbytes, buffers.reply_address, room)
            running = job, buffers
            if reply is not None:
                yield reply
                if self._closed:
                    raise DeviceError("the backend is closed")
                if this_exchange != self._exchanges:
                    raise DeviceError(f"a later exchange has taken over the {unit.title}")
        if running:
            yield self._finish(unit, *running)

    def settle(self) -> None:
        """Leave nothing of an unfinished tile, so that nothing more is written to memory."""
        for unit in list(self.unsettled):
            _halt(unit)
            unit.dma.run()
            self.unsettled.remove(unit)

    def close(self) -> None:
        """Stop both DMAs, and then give back their memory."""
        self._closed = True
        with suppress(DeviceError):
            for unit in (self._fabric.core, self._fabric.engine):
                _halt(unit)
            self.unsettled.clear()
            self._pool.release()
            for unit in (self._fabric.core, self._fabric.engine):
                del unit.dma

    def _finish(self, unit: Unit, job: Job, buffers: Buffers) -> np.ndarray:
        seconds = max(job.cycles, 0) / (self._fabric.clock_mhz * 1e6)
        size = unit.dma.wait(_TIMEOUT_FLOOR_S + _TIMEOUT_FACTOR * seconds, unit.title)
        reply = buffers.take(size // 2)
        if tile.fault_of(reply, unit.lanes):
            # Not settled: the rest of that request may still be going in, and may pass for a tile.
            return reply
        if size != 2 * job.reply_words:
            raise DeviceError(
                f"the {unit.title}'s reply has {size} bytes, not {2 * job.reply_words}"
            )
        self.unsettled.remove(unit)
        return reply


def _refusal(job: Job, lanes: int) -> str | None:
    request = job.request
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


def _halt(unit: Unit) -> None:
    """Leave nothing in the unit or its DMA."""
    unit.dma.reset()
    unit.registers.write(registers.CONTROL.offset, _DISCARD)
    # The engine stays busy until memory has answered all its bursts.
    if not poll(
        lambda: not unit.registers.read(registers.STATE.offset) & _BUSY, _DISCARD_TIMEOUT_S
    ):
        raise DeviceError(f"the {unit.title} stays busy: open the backend again to reload it")
    # Even a halted DMA takes in four beats, so it may hold some that were sent meanwhile.
    unit.dma.reset()

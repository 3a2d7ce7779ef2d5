"""An AXI DMA in simple mode, after PG021, on the two streams of the Verilated core."""

import enum
from dataclasses import dataclass

import numpy as np

from qiattn.board import dma
from qiattn_sim.board.memory import Memory
from qiattn_sim.core import SimulatedCore

_CYCLES_PER_ACCESS = 16
# Longer than the core is ever silent within a reply.
_QUIET_CYCLES = 1 << 15
#: A receiver with no transfer set up still takes this many beats, and keeps them for the next.
_EARLY_BEATS = 4
_NOTHING = np.empty(0, np.uint16)


class Mishap(enum.Enum):
    """What can be made to go wrong. Each happens once, except the last."""

    SILENCE = "the request never reaches the core"
    EARLY_TLAST = "the request loses its last beat"
    MISSING_TLAST = "the request has no TLAST"
    SHORT_REPLY = "the reply loses its first beat"
    READ_ERROR = "the memory answers the sender with an error"
    WRITE_ERROR = "the memory answers the receiver with an error"
    STUCK_RESET = "a reset never ends"


@dataclass
class _Channel:
    control: int = 0
    status: int = dma.HALTED
    address: int = 0
    length: int = 0
    #: The memory of the transfer in hand.
    words: np.ndarray | None = None

    def fail(self, error: int) -> None:
        self.control, self.status, self.words = 0, dma.HALTED | error, None

    def complete(self) -> None:
        self.status, self.words = dma.IDLE, None


class SimulatedDma:
    """Simulation is slow, so a look at the receiver's status lasts until the streams stand still.

    Until then a transfer has hardly begun, so a driver that touches its buffers is found out.
    """

    def __init__(
        self, core: SimulatedCore, memory: Memory, length_bits: int, mishaps: set[Mishap]
    ) -> None:
        self._core, self._memory, self._mishaps = core, memory, mishaps
        self._length_mask = (1 << length_bits) - 1
        self._reset()

    @property
    def busy(self) -> bool:
        """Whether a transfer has begun and not ended."""
        return self._sender.words is not None or self._receiver.words is not None

    def read(self, offset: int) -> int:
        """Read a register."""
        self._advance(to_rest=offset == dma.RECEIVE + dma.STATUS)
        channel, register = self._decode(offset)
        return {
            dma.CONTROL: dma.RESET if Mishap.STUCK_RESET in self._mishaps else channel.control,
            dma.STATUS: channel.status,
            dma.ADDRESS: channel.address,
            dma.LENGTH: channel.length,
        }.get(register, 0)

    def write(self, offset: int, value: int) -> None:
        """Write a register."""
        channel, register = self._decode(offset)
        if register == dma.CONTROL and value & dma.RESET:
            self._reset()
        elif register == dma.CONTROL:
            # Only a reset clears an error.
            if not channel.status & ~(dma.HALTED | dma.IDLE):
                channel.control = value
                channel.status = channel.status & dma.IDLE if value & dma.RUN else dma.HALTED
        elif register == dma.ADDRESS:
            channel.address = value
        elif register == dma.LENGTH:
            if channel.words is not None:
                raise RuntimeError("a transfer was started before the last one had ended")
            channel.length = value & self._length_mask
            if channel.length and not channel.status & dma.HALTED:
                self._begin(channel)
        self._advance(to_rest=False)

    def _decode(self, offset: int) -> tuple[_Channel, int]:
        if offset < dma.RECEIVE:
            return self._sender, offset - dma.SEND
        return self._receiver, offset - dma.RECEIVE

    def _reset(self) -> None:
        self._sender, self._receiver = _Channel(), _Channel()
        self._core.send(_NOTHING)
        self._await_transfer()

    def _await_transfer(self) -> None:
        self._early = _NOTHING
        self._core.receive(_EARLY_BEATS * self._core.geometry.lanes)

    def _happens(self, mishap: Mishap) -> bool:
        happens = mishap in self._mishaps
        self._mishaps.discard(mishap)
        return happens

    def _begin(self, channel: _Channel) -> None:
        core, sending = self._core, channel is self._sender
        lanes = core.geometry.lanes
        if channel.address % (2 * lanes):
            raise RuntimeError("without realignment, an unaligned transfer is undefined")
        channel.status = 0
        channel.words = words = self._memory.at(channel.address, channel.length)
        if words is None:
            channel.fail(dma.DECODE_ERROR)
        elif self._happens(Mishap.READ_ERROR if sending else Mishap.WRITE_ERROR):
            channel.fail(dma.SLAVE_ERROR)
        elif not sending:
            if not core.ended:
                self._early = core.received.copy()
                core.receive(max(len(words) - len(self._early), 0))
        elif not self._happens(Mishap.SILENCE):
            words = words[:-lanes] if self._happens(Mishap.EARLY_TLAST) else words
            core.send(words, tlast=not self._happens(Mishap.MISSING_TLAST))

    def _advance(self, *, to_rest: bool) -> None:
        core, receiver = self._core, self._receiver
        core.run(_CYCLES_PER_ACCESS)
        if to_rest and receiver.words is not None:
            before = -1
            while not core.ended and before < (before := len(core.received)):
                core.run(_QUIET_CYCLES)
            self._deliver(receiver.words)
        if self._sender.words is not None and not core.sending:
            self._sender.complete()

    def _deliver(self, room: np.ndarray) -> None:
        packet = np.concatenate([self._early, self._core.received])
        if len(packet) + (not self._core.ended) > len(room):
            self._receiver.fail(dma.INTERNAL_ERROR)
        elif self._core.ended:
            if self._happens(Mishap.SHORT_REPLY):
                packet = packet[self._core.geometry.lanes :]
            room[: len(packet)] = packet
            self._receiver.length = packet.nbytes
            self._receiver.complete()
            self._await_transfer()

"""An AXI DMA in scatter-gather mode, after PG021, on the streams of a Verilated design."""

import enum
from dataclasses import dataclass, field

import numpy as np

from qiattn.board import dma
from qiattn_sim.board.memory import Memory
from qiattn_sim.core import Simulated

_CYCLES_PER_ACCESS = 16
# Longer than a design ever shows no progress within a tile.
_QUIET_CYCLES = 1 << 15
#: A receiver with no transfer set up still takes this many beats, and keeps them for the next.
_EARLY_BEATS = 4
_NOTHING = np.empty(0, np.uint16)


class Mishap(enum.Enum):
    """What can be made to go wrong. Each happens once, except the last."""

    SILENCE = "the request never arrives"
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
    #: The address of the next descriptor to read.
    current: int = 0
    #: The descriptors of the transfer in hand, each with its buffer.
    chain: list[tuple[np.ndarray, np.ndarray]] = field(default_factory=list)

    def fail(self, error: int) -> None:
        self.control, self.status, self.chain = 0, dma.HALTED | error, []


class SimulatedDma:
    """Simulation is slow, so a look at the receiver's status lasts until the streams stand still.

    Until then a transfer has hardly begun, so a driver that touches its buffers is found out. Each
    write of a tail must give one packet, after the last has ended.
    """

    def __init__(self, design: Simulated, memory: Memory, mishaps: set[Mishap]) -> None:
        self._design, self._memory, self._mishaps = design, memory, mishaps
        self._reset()

    @property
    def busy(self) -> bool:
        """Whether a transfer has begun and not ended."""
        return bool(self._sender.chain or self._receiver.chain)

    def read(self, offset: int) -> int:
        """Read a register."""
        self._advance(to_rest=offset == dma.RECEIVE + dma.STATUS)
        channel, register = self._decode(offset)
        return {
            dma.CONTROL: dma.RESET if Mishap.STUCK_RESET in self._mishaps else channel.control,
            dma.STATUS: channel.status,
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
        elif register == dma.CURRENT and channel.status & dma.HALTED:
            channel.current = value
        elif register == dma.TAIL and not channel.status & dma.HALTED:
            if channel.chain:
                raise RuntimeError("a transfer was started before the last one had ended")
            self._begin(channel, value)
        self._advance(to_rest=False)

    def _decode(self, offset: int) -> tuple[_Channel, int]:
        if offset < dma.RECEIVE:
            return self._sender, offset - dma.SEND
        return self._receiver, offset - dma.RECEIVE

    def _reset(self) -> None:
        self._sender, self._receiver = _Channel(), _Channel()
        self._design.send(_NOTHING)
        self._await_transfer()

    def _await_transfer(self) -> None:
        self._early = _NOTHING
        self._design.receive(_EARLY_BEATS * self._design.lanes)

    def _happens(self, mishap: Mishap) -> bool:
        happens = mishap in self._mishaps
        self._mishaps.discard(mishap)
        return happens

    def _read_chain(self, channel: _Channel, tail: int) -> int:
        """Gives the error, if there is one."""
        while True:
            address = channel.current
            if (found := self._memory.at(address, 4 * dma.DESCRIPTOR_WORDS)) is None:
                return dma.DECODE_ERROR << dma.DESCRIPTOR_ERROR_SHIFT
            descriptor = found.view(np.uint32)
            words = descriptor.tolist()
            if words[dma.OUTCOME_WORD] & dma.COMPLETE:
                return dma.INTERNAL_ERROR << dma.DESCRIPTOR_ERROR_SHIFT
            start, size = words[dma.BUFFER_WORD], words[dma.ORDER_WORD] & dma.LENGTH_MASK
            if start % 8 or address % found.nbytes:
                raise RuntimeError("without realignment, an unaligned transfer is undefined")
            if (buffer := self._memory.at(start, size)) is None or not size:
                return dma.DECODE_ERROR if size else dma.INTERNAL_ERROR
            channel.chain.append((descriptor, buffer))
            channel.current = words[dma.NEXT_WORD]
            if address == tail:
                return 0

    def _begin(self, channel: _Channel, tail: int) -> None:
        design, sending = self._design, channel is self._sender
        channel.status = 0
        if error := self._read_chain(channel, tail):
            channel.fail(error)
        elif self._happens(Mishap.READ_ERROR if sending else Mishap.WRITE_ERROR):
            channel.fail(dma.SLAVE_ERROR)
        elif not sending:
            if not design.ended:
                self._early = design.received.copy()
                room = sum(len(buffer) for _, buffer in channel.chain)
                design.receive(max(room - len(self._early), 0))
        elif not self._happens(Mishap.SILENCE):
            buffers = [buffer for _, buffer in channel.chain]
            words = np.concatenate(buffers) if len(buffers) > 1 else buffers[0]
            words = words[: -design.lanes] if self._happens(Mishap.EARLY_TLAST) else words
            ends = int(channel.chain[-1][0][dma.ORDER_WORD]) & dma.ENDS_PACKET
            design.send(words, tlast=bool(ends) and not self._happens(Mishap.MISSING_TLAST))

    def _advance(self, *, to_rest: bool) -> None:
        design, sender = self._design, self._sender
        design.run(_CYCLES_PER_ACCESS)
        if to_rest and self._receiver.chain:
            before = -1
            while not design.ended and before < (before := design.progress()):
                design.run(_QUIET_CYCLES)
            self._deliver()
        if sender.chain and not design.sending:
            for descriptor, buffer in sender.chain:
                descriptor[dma.OUTCOME_WORD] = dma.COMPLETE | buffer.nbytes
            sender.status, sender.chain = dma.IDLE, []

    def _deliver(self) -> None:
        """A packet that outgrows its descriptors fills them, and then waits for more."""
        design, receiver = self._design, self._receiver
        packet = np.concatenate([self._early, design.received])
        room = sum(len(buffer) for _, buffer in receiver.chain)
        if not design.ended and len(packet) < room:
            return
        if self._happens(Mishap.SHORT_REPLY):
            packet = packet[design.lanes :]
        for descriptor, buffer in receiver.chain:
            part, packet = packet[: len(buffer)], packet[len(buffer) :]
            buffer[: len(part)] = part
            ends = design.ended and not len(packet)
            descriptor[dma.OUTCOME_WORD] = dma.COMPLETE | ends * dma.ENDS_PACKET | part.nbytes
            if ends:
                break
        receiver.status, receiver.chain = dma.IDLE, []
        self._await_transfer()

"""AMD's AXI DMA in scatter-gather mode (PG021), driven through its registers and descriptors.

PYNQ's channel objects allocate new descriptors for each transfer, and wait without a timeout.
"""

import time
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

from qiattn.errors import DeviceError

# Where each channel's registers begin, and their offsets from there.
SEND, RECEIVE = 0x00, 0x30
CONTROL, STATUS, CURRENT, TAIL = 0x00, 0x04, 0x08, 0x10
# Bits of CONTROL, and the place of its count of packets to an interrupt.
RUN, RESET, THRESHOLD_AT = 0x01, 0x04, 16
# Bits of STATUS. The errors of reading or writing a descriptor are the same three, shifted.
HALTED, IDLE, INTERNAL_ERROR, SLAVE_ERROR, DECODE_ERROR = 0x01, 0x02, 0x10, 0x20, 0x40
DESCRIPTOR_ERROR_SHIFT = 4
# Bits of both, for the firmware: an interrupt's enable, and its cause, which writing 1 clears.
DONE_INTERRUPT, ERROR_INTERRUPT = 0x1000, 0x4000

# A descriptor's 32-bit words. The order and the outcome each have a length in their low bits.
DESCRIPTOR_WORDS, NEXT_WORD, BUFFER_WORD, ORDER_WORD, OUTCOME_WORD = 16, 0, 2, 6, 7
ENDS_PACKET, BEGINS_PACKET, COMPLETE = 1 << 26, 1 << 27, 1 << 31
LENGTH_MASK = ENDS_PACKET - 1

_DATA_ERRORS = {
    INTERNAL_ERROR: "an internal error",
    SLAVE_ERROR: "an error from the memory",
    DECODE_ERROR: "an address with no memory",
}
_ERRORS = {
    **_DATA_ERRORS,
    **{
        bit << DESCRIPTOR_ERROR_SHIFT: f"{text} in a descriptor"
        for bit, text in _DATA_ERRORS.items()
    },
    HALTED: "no error",
}
#: The bits of STATUS that say that a channel has stopped.
STOPPED = sum(_ERRORS)

#: The shape of one DMA's descriptors. Each channel takes two in turn, so that its tail moves.
DESCRIPTORS = (2, 2, DESCRIPTOR_WORDS)
_CHANNELS = (SEND, RECEIVE)
_RESET_TIMEOUT_S = 0.1
# Sleeping lets the service's other threads run. A small tile is done before the first look.
_POLL_S = 50e-6


class Registers(Protocol):
    """The part of ``pynq.MMIO`` that is used. It takes Python's integers, not numpy's."""

    def read(self, offset: int) -> int: ...

    def write(self, offset: int, data: int) -> None: ...


def poll(is_done: Callable[[], object], timeout_s: float) -> bool:
    """Whether it came true in time."""
    deadline = time.monotonic() + timeout_s
    while True:
        # The clock is read first, so that a process that was kept waiting looks once more.
        late = time.monotonic() > deadline
        if (done := bool(is_done())) or late:
            return done
        time.sleep(_POLL_S)


class Dma:
    """Both channels of one DMA.

    Args:
        descriptors: an uncached PYNQ buffer of 32-bit words, in the shape ``DESCRIPTORS``.
    """

    def __init__(self, registers: Registers, descriptors: Any) -> None:
        self._read, self._write = registers.read, registers.write
        self._buffer, self._words = descriptors, np.asarray(descriptors)
        places = 4 * DESCRIPTOR_WORDS * np.arange(4).reshape(DESCRIPTORS[:2])
        self._addresses = (places + int(descriptors.physical_address)).tolist()
        self._turn = 0

    def reset(self) -> None:
        """Drop both transfers, and leave both channels halted."""
        self._write(SEND + CONTROL, RESET)
        self._expect_clear(SEND + CONTROL, RESET, "come out of reset")

    def run(self) -> None:
        """Make both channels, which must be halted, ready for a transfer."""
        self._turn = 1
        for words, addresses, channel in zip(self._words, self._addresses, _CHANNELS, strict=True):
            words[:, NEXT_WORD] = addresses[::-1]
            self._write(channel + CURRENT, addresses[0])
            self._write(channel + CONTROL, RUN)
            self._expect_clear(channel + STATUS, HALTED, "start")

    def start(self, request_address: int, size: int, reply_address: int, room: int) -> None:
        """Send ``size`` bytes as one packet, and receive one packet of at most ``room``."""
        self._turn = turn = 1 - self._turn
        self._words[:, turn, [BUFFER_WORD, ORDER_WORD, OUTCOME_WORD]] = [
            [request_address, size | BEGINS_PACKET | ENDS_PACKET, 0],
            [reply_address, room, 0],
        ]
        self._buffer.flush()  # even uncached writes can wait in the processor
        self._write(RECEIVE + TAIL, self._addresses[1][turn])
        self._write(SEND + TAIL, self._addresses[0][turn])

    def wait(self, timeout_s: float, sender: str) -> int:
        """The bytes received from ``sender``, once its packet has ended."""
        words = self._words[1, self._turn]

        def has_ended() -> int:
            # Not the IDLE bit, which may still be that of the transfer before.
            return self._read(RECEIVE + STATUS) & STOPPED or int(words[OUTCOME_WORD]) & COMPLETE

        poll(has_ended, timeout_s)
        outcome = int(words[OUTCOME_WORD])
        if outcome & ~(LENGTH_MASK | BEGINS_PACKET) == COMPLETE | ENDS_PACKET:
            return outcome & LENGTH_MASK
        for name, channel in (("sending", SEND), ("receiving", RECEIVE)):
            if (status := self._read(channel + STATUS)) & STOPPED:
                cause = next(text for bit, text in _ERRORS.items() if status & bit)
                raise DeviceError(f"the DMA stopped {name}, and reports {cause}")
        if outcome & COMPLETE:
            raise DeviceError(f"the {sender}'s reply is longer than its buffer")
        raise DeviceError(f"the {sender} did not answer within {timeout_s:.2f} s")

    def _expect_clear(self, offset: int, bit: int, action: str) -> None:
        if not poll(lambda: not self._read(offset) & bit, _RESET_TIMEOUT_S):
            raise DeviceError(f"the DMA does not {action}: open the backend again to reload it")

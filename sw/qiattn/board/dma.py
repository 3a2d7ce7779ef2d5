"""AMD's AXI DMA in simple mode (PG021), driven through its registers.

PYNQ's channel objects make twenty register accesses for a tile, and wait without a timeout.
"""

import time
from collections.abc import Callable
from typing import Protocol

from qiattn.errors import DeviceError

# Where each channel's registers begin, and their offsets from there.
SEND, RECEIVE = 0x00, 0x30
CONTROL, STATUS, ADDRESS, LENGTH = 0x00, 0x04, 0x18, 0x28
# Bits of CONTROL, then of STATUS.
RUN, RESET = 0x01, 0x04
HALTED, IDLE, INTERNAL_ERROR, SLAVE_ERROR, DECODE_ERROR = 0x01, 0x02, 0x10, 0x20, 0x40
# Bits of both, for the firmware: an interrupt's enable, and its cause, which writing 1 clears.
DONE_INTERRUPT, ERROR_INTERRUPT = 0x1000, 0x4000

_ERRORS = {
    INTERNAL_ERROR: "an internal error",
    SLAVE_ERROR: "an error from the memory",
    DECODE_ERROR: "an address with no memory",
    HALTED: "no error",
}
_STOPPED = sum(_ERRORS)
_ENDED = IDLE | _STOPPED
_RESET_TIMEOUT_S = 0.1
# Sleeping lets the service's other threads run. A small tile is done before the first look.
_POLL_S = 50e-6


class Registers(Protocol):
    """The part of ``pynq.MMIO`` that is used. It takes Python's integers, not numpy's."""

    def read(self, offset: int) -> int: ...

    def write(self, offset: int, data: int) -> None: ...


class Dma:
    """Both channels of one DMA."""

    def __init__(self, registers: Registers) -> None:
        self._read, self._write = registers.read, registers.write

    def reset(self) -> None:
        """Drop both transfers, and leave both channels halted."""
        self._write(SEND + CONTROL, RESET)
        self._expect_clear(SEND + CONTROL, RESET, "come out of reset")

    def run(self) -> None:
        """Make both channels ready for a transfer."""
        for channel in (SEND, RECEIVE):
            self._write(channel + CONTROL, RUN)
            self._expect_clear(channel + STATUS, HALTED, "start")

    def start(self, channel: int, address: int, size: int) -> None:
        """Send ``size`` bytes as one packet, or receive one packet of at most that many."""
        self._write(channel + ADDRESS, address)
        self._write(channel + LENGTH, size)

    def wait(self, timeout_s: float) -> int:
        """The bytes received, once the packet has ended."""
        status = self._poll(RECEIVE + STATUS, lambda word: bool(word & _ENDED), timeout_s)
        for name, word in (("sending", self._read(SEND + STATUS)), ("receiving", status)):
            if word & _STOPPED:
                cause = next(text for bit, text in _ERRORS.items() if word & bit)
                raise DeviceError(f"the DMA stopped {name}, and reports {cause}")
        if not status & IDLE:
            raise DeviceError(f"the core did not answer within {timeout_s:.2f} s")
        return self._read(RECEIVE + LENGTH)

    def _expect_clear(self, offset: int, bit: int, action: str) -> None:
        if self._poll(offset, lambda word: not word & bit, _RESET_TIMEOUT_S) & bit:
            raise DeviceError(f"the DMA does not {action}: open the backend again to reload it")

    def _poll(self, offset: int, done: Callable[[int], bool], timeout_s: float) -> int:
        deadline = time.monotonic() + timeout_s
        while True:
            # The clock is read first, so that a process that was kept waiting looks once more.
            late = time.monotonic() > deadline
            if done(word := self._read(offset)) or late:
                return word
            time.sleep(_POLL_S)

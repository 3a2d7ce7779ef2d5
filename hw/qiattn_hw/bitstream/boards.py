"""The boards, and the fabric clocks that they can make."""

import math
from typing import NamedTuple

from qiattn.board.design import CONTROL_CLOCK_MHZ, IO_PLL_MHZ
from qiattn.errors import InputError

#: The default comes first. The two have the same chip, crystal, PLL and DDR settings.
BOARDS = ("pynq-z2", "pynq-z1")
PART = "xc7z020clg400-1"
SLOWEST_MHZ, FASTEST_MHZ = 20, 250
# So that 142 means 142.857, and not the next clock down.
_TOLERANCE = 1.011


class Clock(NamedTuple):
    """A fabric clock: the I/O PLL over ``divisor``. The second divisor stays at 1."""

    divisor: int

    @property
    def mhz(self) -> float:
        return IO_PLL_MHZ / self.divisor

    @property
    def period_ns(self) -> float:
        return 1000 * self.divisor / IO_PLL_MHZ

    @property
    def for_control(self) -> "Clock":
        """That of the DMAs' registers, beside this one. It may not be the faster of the two.

        It is this clock over a whole number, so that paths between the two have a whole period.
        """
        return Clock(self.divisor * math.ceil(self.mhz / CONTROL_CLOCK_MHZ))


def clock_for(mhz: float) -> Clock:
    """The fastest clock that the board can make without exceeding ``mhz`` by over about 1%."""
    if not SLOWEST_MHZ <= mhz <= FASTEST_MHZ:
        raise InputError(f"the clock must be {SLOWEST_MHZ} to {FASTEST_MHZ} MHz, not {mhz:g}")
    return Clock(math.ceil(IO_PLL_MHZ / (mhz * _TOLERANCE)))

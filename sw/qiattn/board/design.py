"""What the block design, its driver and the firmware agree on."""

import math
from typing import NamedTuple

#: The overlay is ``qiattn.bit`` beside ``qiattn.hwh``.
OVERLAY = "qiattn"
#: Four lanes fill a 64-bit HP port.
LANES = 4

CRYSTAL_MHZ = 50
#: Set by the boot loader. An overlay can change only what divides the PLL's output.
IO_PLL_MULTIPLIER = 20
IO_PLL_MHZ = CRYSTAL_MHZ * IO_PLL_MULTIPLIER
#: What the bitstream asks for, and what the board then makes.
DEFAULT_CLOCK_MHZ = 150
CLOCK_MHZ = IO_PLL_MHZ / math.ceil(IO_PLL_MHZ / DEFAULT_CLOCK_MHZ)
#: The DMAs' registers have a clock of their own, of at most this. docs/bitstream.md says why.
CONTROL_CLOCK_MHZ = 100


class Cell(NamedTuple):
    """A block with registers. PYNQ finds it in the .hwh by its name."""

    name: str
    address: int


CORE, CORE_DMA = Cell("qiattn_0", 0x43C0_0000), Cell("dma_0", 0x4040_0000)
ENGINE, ENGINE_DMA = Cell("qiattn_engine_0", 0x43C1_0000), Cell("dma_1", 0x4041_0000)
CELLS = CORE, CORE_DMA, ENGINE, ENGINE_DMA
ADDRESS_RANGE = 0x1_0000

#: The width of a DMA's lengths. The default, 14, would not hold one full row.
DMA_LENGTH_BITS = 26

#: The processing system's number for each line. 64 is left free, for the firmware's doorbell.
INTERRUPTS = {"send": 61, "receive": 62, "core": 63}
INTERRUPTS |= {"engine_send": 65, "engine_receive": 66, "engine": 67}

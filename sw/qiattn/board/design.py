"""What the block design, its driver and the firmware agree on."""

import math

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

# The cells' names, which PYNQ reads from the .hwh.
CORE_CELL = "qiattn_0"
DMA_CELL = "dma_0"

CORE_ADDRESS = 0x43C0_0000
DMA_ADDRESS = 0x4040_0000
ADDRESS_RANGE = 0x1_0000

#: The width of the DMA's length registers. The default, 14, would not hold one full row.
DMA_LENGTH_BITS = 26

#: The processing system's number for each line, in their order on ``IRQ_F2P``.
INTERRUPTS = {"send": 61, "receive": 62, "core": 63}

"""What goes into the Tcl, and a check that the same came out in the ``.hwh``."""

from collections.abc import Iterable
from pathlib import Path

from qiattn.board import design
from qiattn.board.handoff import read
from qiattn.engine import tiles
from qiattn.errors import QiattnError
from qiattn_hw.bitstream import boards

#: The wrappers' modules.
CORE_MODULE, ENGINE_MODULE = "qiattn_axi", "qiattn_engine_axi"
_STREAM_BITS = 16 * design.LANES
_HP_BITS = 64


def settings_script(clock: boards.Clock, sources: Iterable[str]) -> str:
    """``settings.tcl``: the array that the scripts in hw/vivado read."""
    settings = {
        "overlay": design.OVERLAY,
        "core_module": CORE_MODULE,
        "engine_module": ENGINE_MODULE,
        "sources": " ".join(sources),
        "part": boards.PART,
        "crystal_mhz": design.CRYSTAL_MHZ,
        "io_pll_multiplier": design.IO_PLL_MULTIPLIER,
        "divisor": clock.divisor,
        "clock_mhz": f"{clock.mhz:.6f}",
        "period_ns": clock.period_ns,
        "control_divisor": clock.for_control.divisor,
        "control_mhz": f"{clock.for_control.mhz:.6f}",
        "address_range": f"0x{design.ADDRESS_RANGE:08X}",
        "stream_bits": _STREAM_BITS,
        "engine_stream_bits": 16 * tiles.LANES,
        "dma_length_bits": design.DMA_LENGTH_BITS,
        "interrupts": " ".join(f"{line} {number}" for line, number in design.INTERRUPTS.items()),
    }
    for role, cell in zip(("core", "core_dma", "engine", "engine_dma"), design.CELLS, strict=True):
        settings |= {f"{role}_cell": cell.name, f"{role}_address": f"0x{cell.address:08X}"}
    return "".join(f"set settings({name}) {{{value}}}\n" for name, value in settings.items())


def check(hwh: Path, clock: boards.Clock) -> None:
    """Raise unless ``hwh`` describes the design that the driver expects, at the clock timed.

    Vivado only warns when it ignores a property, and PYNQ believes this file.
    """
    expected = {
        ("ps", "PCW_IOPLL_CTRL_FBDIV"): design.IO_PLL_MULTIPLIER,
        ("ps", "PCW_FCLK0_PERIPHERAL_DIVISOR0"): clock.divisor,
        ("ps", "PCW_FCLK0_PERIPHERAL_DIVISOR1"): 1,
        ("ps", "PCW_FCLK1_PERIPHERAL_DIVISOR0"): clock.for_control.divisor,
        ("ps", "PCW_FCLK1_PERIPHERAL_DIVISOR1"): 1,
        **{("ps", f"PCW_S_AXI_HP{port}_DATA_WIDTH"): _HP_BITS for port in range(4)},
        **{(cell.name, "BASEVALUE"): cell.address for cell in design.CELLS},
    }
    for dma in (design.CORE_DMA.name, design.ENGINE_DMA.name):
        expected |= {(dma, "C_INCLUDE_SG"): 1, (dma, "C_SG_LENGTH_WIDTH"): design.DMA_LENGTH_BITS}
        for bus in ("M_AXIS_MM2S_T", "S_AXIS_S2MM_T", "M_AXI_MM2S_", "M_AXI_S2MM_"):
            expected[dma, f"C_{bus}DATA_WIDTH"] = _STREAM_BITS
    found = read(hwh)
    for (cell, name), value in expected.items():
        text = found.get((cell, name))
        if text is None or int(text, 0) != value:
            raise QiattnError(
                f"Vivado did not build what was asked: in {hwh.name}, {name} of {cell} is "
                f"{text or 'missing'}, not {value:{'#x' if name == 'BASEVALUE' else 'd'}}"
            )

"""What goes into the Tcl, and a check that the same came out in the ``.hwh``."""

from collections.abc import Iterable
from pathlib import Path
from xml.etree import ElementTree

from qiattn.board import design
from qiattn.errors import QiattnError
from qiattn_hw.bitstream import boards

_STREAM_BITS = 16 * design.LANES
_HP_BITS = 64


def settings_script(clock: boards.Clock, module: str, sources: Iterable[str]) -> str:
    """``settings.tcl``: the array that the scripts in hw/vivado read."""
    settings = {
        "overlay": design.OVERLAY,
        "module": module,
        "sources": " ".join(sources),
        "part": boards.PART,
        "crystal_mhz": design.CRYSTAL_MHZ,
        "io_pll_multiplier": design.IO_PLL_MULTIPLIER,
        "divisor": clock.divisor,
        "clock_mhz": f"{clock.mhz:.6f}",
        "period_ns": clock.period_ns,
        "core_cell": design.CORE_CELL,
        "dma_cell": design.DMA_CELL,
        "core_address": f"0x{design.CORE_ADDRESS:08X}",
        "dma_address": f"0x{design.DMA_ADDRESS:08X}",
        "address_range": f"0x{design.ADDRESS_RANGE:08X}",
        "stream_bits": _STREAM_BITS,
        "dma_length_bits": design.DMA_LENGTH_BITS,
        "interrupts": " ".join(f"{line} {number}" for line, number in design.INTERRUPTS.items()),
    }
    return "".join(f"set settings({name}) {{{value}}}\n" for name, value in settings.items())


def check(hwh: Path, clock: boards.Clock) -> None:
    """Raise unless ``hwh`` describes the design that the driver expects, at the clock timed.

    Vivado only warns when it ignores a property, and PYNQ believes this file.
    """
    expected = {
        ("ps", "PCW_IOPLL_CTRL_FBDIV"): design.IO_PLL_MULTIPLIER,
        ("ps", "PCW_FCLK0_PERIPHERAL_DIVISOR0"): clock.divisor,
        ("ps", "PCW_FCLK0_PERIPHERAL_DIVISOR1"): 1,
        ("ps", "PCW_S_AXI_HP0_DATA_WIDTH"): _HP_BITS,
        ("ps", "PCW_S_AXI_HP2_DATA_WIDTH"): _HP_BITS,
        (design.DMA_CELL, "C_INCLUDE_SG"): 0,
        (design.DMA_CELL, "C_SG_LENGTH_WIDTH"): design.DMA_LENGTH_BITS,
        (design.DMA_CELL, "C_M_AXIS_MM2S_TDATA_WIDTH"): _STREAM_BITS,
        (design.DMA_CELL, "C_S_AXIS_S2MM_TDATA_WIDTH"): _STREAM_BITS,
        (design.DMA_CELL, "C_M_AXI_MM2S_DATA_WIDTH"): _STREAM_BITS,
        (design.DMA_CELL, "C_M_AXI_S2MM_DATA_WIDTH"): _STREAM_BITS,
        (design.DMA_CELL, "BASEVALUE"): design.DMA_ADDRESS,
        (design.CORE_CELL, "BASEVALUE"): design.CORE_ADDRESS,
    }
    found = read(hwh)
    for (cell, name), value in expected.items():
        text = found.get((cell, name))
        if text is None or int(text, 0) != value:
            raise QiattnError(
                f"Vivado did not build what was asked: in {hwh.name}, {name} of {cell} is "
                f"{text or 'missing'}, not {value:{'#x' if name == 'BASEVALUE' else 'd'}}"
            )


def read(hwh: Path) -> dict[tuple[str, str], str]:
    """Each parameter, and each base address as ``BASEVALUE``, by cell and upper-case name."""
    try:
        root = ElementTree.parse(hwh)
    except ElementTree.ParseError as error:
        raise QiattnError(f"{hwh.name} is damaged: {error}") from error
    found = {
        (module.attrib["INSTANCE"], parameter.attrib["NAME"].upper()): parameter.get("VALUE", "")
        for module in root.iter("MODULE")
        for parameter in module.iterfind("PARAMETERS/PARAMETER")
    }
    for segment in root.iter("MEMRANGE"):
        found[segment.attrib["INSTANCE"], "BASEVALUE"] = segment.attrib["BASEVALUE"]
    return found

"""Reading the ``.hwh`` that Vivado writes beside a bitstream."""

from pathlib import Path
from xml.etree import ElementTree

from qiattn.board import design
from qiattn.errors import DeviceError


def read(hwh: Path) -> dict[tuple[str, str], str]:
    """Each parameter, and each base address as ``BASEVALUE``, by cell and upper-case name."""
    try:
        root = ElementTree.parse(hwh)
    except ElementTree.ParseError as error:
        raise DeviceError(f"{hwh.name} is damaged: {error}") from error
    found = {
        (module.attrib["INSTANCE"], parameter.attrib["NAME"].upper()): parameter.get("VALUE", "")
        for module in root.iter("MODULE")
        for parameter in module.iterfind("PARAMETERS/PARAMETER")
    }
    for segment in root.iter("MEMRANGE"):
        found[segment.attrib["INSTANCE"], "BASEVALUE"] = segment.attrib["BASEVALUE"]
    return found


def clock_mhz(hwh: Path) -> float:
    """The clock at which the design was timed."""
    found = read(hwh)
    names = ("IOPLL_CTRL_FBDIV", "FCLK0_PERIPHERAL_DIVISOR0", "FCLK0_PERIPHERAL_DIVISOR1")
    try:
        multiplier, first, second = (int(found["ps", f"PCW_{name}"]) for name in names)
    except (KeyError, ValueError) as error:
        raise DeviceError(f"{hwh.name} does not give the design's clock: {error!r}") from error
    return design.CRYSTAL_MHZ * multiplier / (first * second)

"""Finding the overlay, loading it, and making sure that it is the one this driver is for."""

import errno
import os
import socket
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import pynq
from pynq.lib.dma import DMA

from qiattn import registers
from qiattn.board import design
from qiattn.board.dma import Dma, Registers
from qiattn.errors import DeviceError, InputError
from qiattn.geometry import Geometry

_REBUILD = "run `make bitstream`, and copy both the .bit and the .hwh"


class Fabric(NamedTuple):
    """A loaded overlay."""

    core: Registers
    dma: Dma
    geometry: Geometry
    clock_mhz: float
    simulated: bool


def find(overlay: str | os.PathLike[str] | None) -> Path:
    """The .bit that is named, here or in ``QIATTN_OVERLAY``, or else one in a usual place."""
    if named := overlay or os.environ.get("QIATTN_OVERLAY"):
        places = [Path(named).expanduser()]
    else:
        installed = Path(pynq.__file__).with_name("overlays") / design.OVERLAY
        places = [Path(folder, f"{design.OVERLAY}.bit") for folder in (".", "build", installed)]
    bit = next((place for place in places if place.is_file()), None)
    if bit is None:
        raise InputError(
            f"no overlay at {' or '.join(map(str, places))}: {_REBUILD} there, "
            "or set QIATTN_OVERLAY to the .bit"
        )
    if bit.suffix != ".bit":
        raise InputError(f"the overlay must be a .bit file, not {bit}")
    if not bit.with_suffix(".hwh").is_file():
        raise InputError(f"{bit.with_suffix('.hwh')} is missing: it must lie beside {bit.name}")
    return bit.absolute()


def claim() -> socket.socket:
    """Hold the board until the result is closed: a second user would reload it under the first."""
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "No devices found")
            tag = pynq.Device.active_device.tag
    except RuntimeError as error:
        raise DeviceError(
            "PYNQ finds no board: run this on one, as root in a login shell (sudo -i)"
        ) from error
    # An abstract socket's name is a lock that needs no file, and that ends with its process.
    lock = socket.socket(socket.AF_UNIX)
    try:
        lock.bind(f"\0qiattn {tag}")
    except OSError as error:
        lock.close()
        if error.errno != errno.EADDRINUSE:
            raise
        raise DeviceError(
            "the board is in use: close the other pynq backend, or stop `qiattn serve`"
        ) from error
    return lock


def load(bit: Path, *, transfer_bytes: int) -> Fabric:
    """Program the fabric, and check it. The DMA must manage transfers of ``transfer_bytes``."""
    try:
        overlay = pynq.Overlay(str(bit), download=False)
        # Before any access: on a Zynq, reading an address that nothing answers kills the process.
        core_cell = _cell(overlay, design.CORE_CELL, design.CORE_ADDRESS)
        dma_cell = _cell(overlay, design.DMA_CELL, design.DMA_ADDRESS)
        overlay.download()
        core, dma_registers = (
            pynq.MMIO(cell["phys_addr"], cell["addr_range"]) for cell in (core_cell, dma_cell)
        )
    except DeviceError:
        raise
    except Exception as error:  # PYNQ's parsers raise all sorts for a damaged file
        raise DeviceError(f"PYNQ cannot load {bit}: {error}") from error
    geometry = _identify(core)
    dma = Dma(dma_registers)
    dma.reset()
    dma.run()
    _check_dma(dma_cell, transfer_bytes)
    return Fabric(core, dma, geometry, pynq.Clocks.fclk0_mhz, hasattr(overlay.device, "simulated"))


def _cell(overlay: Any, name: str, address: int) -> dict[str, Any]:
    for path, cell in overlay.ip_dict.items():
        # PYNQ may add the interface's name to that of a module reference.
        if path.partition("/")[0] == name and cell.get("phys_addr") == address:
            return dict(cell)
    raise DeviceError(f"the .hwh has no {name} at 0x{address:08X}: {_REBUILD}")


def _identify(core: Registers) -> Geometry:
    if (found := core.read(registers.ID.offset)) != registers.CORE_ID:
        raise DeviceError(f"the .bit has no qiattn core (its ID reads 0x{found:08X}): {_REBUILD}")
    major = registers.VERSION.fields.decode(core.read(registers.VERSION.offset))["major"]
    if major != (wanted := registers.CORE_VERSION["major"]):
        raise DeviceError(
            f"the core is version {major}, and this driver needs {wanted}: {_REBUILD}"
        )
    sizes = registers.GEOMETRY.fields.decode(core.read(registers.GEOMETRY.offset))
    if sizes["lanes"] != design.LANES:
        raise DeviceError(f"the core has {sizes['lanes']} lanes, not {design.LANES}: {_REBUILD}")
    return Geometry(**sizes)


def _check_dma(cell: dict[str, Any], transfer_bytes: int) -> None:
    if int(cell["parameters"].get("c_include_sg", 0)):
        raise DeviceError(f"the DMA is built for scatter-gather: {_REBUILD}")
    # This waits for ever for the channels to run, so it comes once they are seen to. The driver
    # polls, so PYNQ need not look for an interrupt controller.
    described = DMA({**cell, "interrupts": {}, "device": pynq.Device.active_device})
    if described.buffer_max_size < transfer_bytes:
        raise DeviceError(
            f"the DMA moves at most {described.buffer_max_size} bytes at once, and a tile may "
            f"have {transfer_bytes}: {_REBUILD}"
        )
